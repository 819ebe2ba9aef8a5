"""The `visgraphnet` descriptor of Florindo et al."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ..config.options import Text
from ..config.settings import DistinctValues
from ..kernels.visibility import compute_degrees_by_distance
from .networks.model import Network, Precision, get_default_size
from .networks.pretrained import PretrainedDescriptor

GRAPH_KINDS = {"H": "horizontal", "N": "natural", "W": "weighted"}


class VisGraphNet(PretrainedDescriptor):
    """Degrees of the visibility graphs of a network's last features, read as a series.

    With A the adjacency matrix of the horizontal (H), natural (N) or weighted (W) graph, block `H2` is A²·1,
    and so on; `DS` is `H1` in ascending order. Florindo et al., arXiv:2108.12490.

    Parameters
    ----------
    blocks : any of H1 to H3, N1 to N3, W1 to W3 and DS.
    model : a timm name. The paper's series is VGG's fc7 after its ReLU.
    weights : the path of a local file with that model's weights. By default they are downloaded.
    precision : "auto" is float16 on a GPU and float32 on a CPU. "bfloat16" is faster than "float32" on CPUs that
        support it. Lower precision changes degrees near ties.

    >>> VisGraphNet(model="resnet18.a1_in1k").transform([np.eye(64, dtype=np.uint8)]).shape
    (1, 1024)
    """

    kind = "visgraphnet"

    blocks: DistinctValues[Literal["H1", "H2", "H3", "N1", "N2", "N3", "W1", "W2", "W3", "DS"]] = ("H1", "DS")
    model: str = "vgg16.tv_in1k"
    weights: Text = None
    precision: Precision = "auto"

    def get_network(self, get_size: Callable[[str], int] = get_default_size) -> Network:
        return Network(self.model, self.weights, 224, self.precision)

    def feature_names(self) -> list[str]:
        return [f"{block}.{i}" for block in self.blocks for i in range(self.get_network().get_output_widths()[0])]

    def compile(self) -> None:
        self._compute_blocks(np.zeros(2))

    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return np.array([self._compute_blocks(series) for series in outputs.astype(np.float64)])

    def _compute_blocks(self, series: np.ndarray) -> np.ndarray:
        """Return the concatenated blocks of one series. Each graph is built once, for its greatest distance."""
        max_distances = {block[0]: int(block[1]) for block in sorted(name.replace("DS", "H1") for name in self.blocks)}
        degrees = {
            graph: compute_degrees_by_distance(series, GRAPH_KINDS[graph], distance)
            for graph, distance in max_distances.items()
        }
        return np.concatenate(
            [np.sort(degrees["H"][1]) if block == "DS" else degrees[block[0]][int(block[1])] for block in self.blocks]
        )
