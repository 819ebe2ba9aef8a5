"""Kernels, on one core"""

import os
from functools import partial
from pathlib import Path

import numpy as np
from helpers import make_texture
from reference import descriptors as reference
from skimage.feature import local_binary_pattern
from threadpoolctl import threadpool_limits

import daskgraphtex as dgt

from .tools import find_dataset, print_header, print_row, time_best, time_script

AVX2 = """
import os, sys
os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+bmi2", OPENBLAS_CORETYPE="Haswell")
sys.path.append(sys.argv[1])
from parts import kernels
with kernels.threadpool_limits(1): kernels.compare_with_blas("AVX2 alone")
"""


def compare_with_blas(note: str) -> float:
    image, square = make_texture(0, shape=(960, 1280)), np.ones((1669, 1669), np.float32)  # 9.3 GFLOP
    seconds = time_best(partial(dgt.Micrograph().transform, [image]), 15)
    print_row(
        f"`Micrograph`, 1280×960, {note}",
        seconds,
        "BLAS, 9.3 GFLOP",
        time_best(partial(np.matmul, square, square.copy()), 15),
    )
    return seconds


def run_benchmark(directory: Path) -> None:
    os.environ["RAYON_NUM_THREADS"] = "1"
    import rustygraph
    import ts2vg

    fc7 = dgt.Backbone("vgg16.tv_in1k").transform(sorted(find_dataset("fmd").glob("*/*.jpg"))[::16]).astype(np.float64)
    print_header()
    with threadpool_limits(1):
        large, seconds = make_texture(0, shape=(960, 1280)), compare_with_blas("this CPU")
        time_script(AVX2, Path(__file__).parent.parent)
        print_row(
            "`Micrograph`, 1280×960",
            seconds,
            "scikit-image's LBP, 8 points",
            time_best(lambda: local_binary_pattern(large, 8, 1)),
        )
        for shape in ((960, 1280), (333, 517), (128, 128)):
            colour, size = [make_texture(seed, shape=shape, colour=True) for seed in range(4)], "{1}×{0}".format(*shape)
            seconds = time_best(partial(dgt.Micrograph().transform, colour)) / 4
            print_row(
                f"`Micrograph`, {size} RGB",
                seconds,
                "NumPy reference",
                time_best(partial(reference.compute_micrograph, colour[0]), 3),
            )
            print_row(
                f"`Multiscale`, {size} RGB",
                time_best(partial(dgt.Multiscale().transform, colour)) / 4,
                "`Micrograph`",
                seconds,
            )

        for graph, builder in (("natural", ts2vg.NaturalVG), ("horizontal", ts2vg.HorizontalVG)):
            build_graph, edges, batch = (
                getattr(rustygraph, f"{graph}_visibility{end}") for end in ("", "_edges", "_batch")
            )
            peers = {
                "ts2vg": lambda builder=builder: [builder().build(y, only_degrees=True).degrees for y in fc7],
                "pyrustygraph": lambda build_graph=build_graph: [build_graph(y).degree_sequence() for y in fc7],
                "pyrustygraph, edges": lambda edges=edges: [np.bincount(edges(y).ravel()) for y in fc7],
                "pyrustygraph, batch": lambda batch=batch: [
                    np.bincount(part.ravel())
                    for edge_list, ends in [batch(fc7)]
                    for part in np.split(edge_list, ends[1:-1])
                ],
            }
            times = {name: time_best(peer, 9) / len(fc7) for name, peer in peers.items()}
            seconds = time_best(partial(dgt.visibility_degrees, fc7, graph), 9) / len(fc7)
            for name in ("ts2vg", min(list(times)[1:], key=times.__getitem__)):
                print_row(f"`visibility_degrees`, {graph}, one fc7 vector", seconds, name, times[name])
