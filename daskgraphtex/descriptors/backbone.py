"""The `backbone` descriptor: pooled features of a pretrained network."""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from ..config.options import Text
from ..config.settings import DistinctValues
from .networks.model import Network, Precision, get_default_size
from .networks.pretrained import PretrainedDescriptor

DEFAULT_MODEL, DEFAULT_SIZE, DEFAULT_DEPTHS = "vit_base_patch14_dinov2.lvd142m", 154, (0.75, 1.0)


class Backbone(PretrainedDescriptor):
    """The pooled features of any timm model, and the mean and standard deviation of its channels at chosen depths.

    The entire image is resized to a square, with no crop. The default model is DINOv2 ViT-B/14
    (Oquab et al., arXiv:2304.07193).

    Parameters
    ----------
    model : a timm name. With "vgg16.tv_in1k" the block `pooled` is fc7, the series that VisGraphNet starts from.
    weights : the path of a local file with that model's weights. By default they are downloaded.
    size : the side of the square. By default 154 for the default model; else the model's own, or 224 above 384.
    depths : fractions of the network's depth. By default 0.75 and 1 for the default model, and none otherwise.
    precision : "auto" is float16 on a GPU and float32 on a CPU. "bfloat16" is faster than "float32" on CPUs that
        support it. Lower precision changes the features slightly.

    >>> import numpy as np
    >>> Backbone(model="resnet18.a1_in1k").transform([np.eye(64, dtype=np.uint8)]).shape
    (1, 512)
    """

    kind = "backbone"

    model: str = DEFAULT_MODEL
    weights: Text = None
    size: Annotated[int, Field(ge=32, le=1024)] | None = None
    depths: DistinctValues[Annotated[float, Field(gt=0, le=1)]] | None = None
    precision: Precision = "auto"

    def get_network(self, get_size: Callable[[str], int] = get_default_size) -> Network:
        size, depths = (DEFAULT_SIZE, DEFAULT_DEPTHS) if self.model == DEFAULT_MODEL else (get_size(self.model), ())
        sorted_depths = tuple(sorted(self.depths or depths))
        return Network(self.model, self.weights, self.size or size, self.precision, sorted_depths)

    def feature_names(self) -> list[str]:
        network = self.get_network()
        moments = (f"depth{round(100 * depth)}.{name}" for depth in network.depths for name in ("mean", "std"))
        widths = zip(["pooled", *moments], network.get_output_widths(), strict=True)
        return [f"{prefix}.{i}" for prefix, width in widths for i in range(width)]
