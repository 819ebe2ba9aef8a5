"""Listing a million files, and the regions of one image"""

import os
from pathlib import Path

import numpy as np
from helpers import make_disc_mask, make_texture, save_image
from scipy.spatial import KDTree

from .tools import print_header, print_row, time_command, time_extract, time_interleaved, time_script

WALK = """
import os, sys
[os.stat(f"{root}/{name}") for root, _, names in os.walk(sys.argv[1]) for name in names]
"""


def run_benchmark(directory: Path) -> None:
    print_header()
    measure_regions(directory)
    for title, has_masks in (("a million images", False), ("half a million images beside their masks", True)):
        root = link_million_files(directory / title, has_masks)
        seconds, floor_seconds = time_interleaved(
            lambda root=root: time_command("extract", root, directory / "none", "--dry-run"),
            lambda root=root: time_script(WALK, root),
        )
        print_row(f"`extract --dry-run`, {title}", seconds, "`os.walk` and `stat`", floor_seconds)


def measure_regions(directory: Path) -> None:
    """Time regions that fill the image, which is the worst case for their count."""
    save_image(directory / "in/a.png", make_texture(0, 4, (4096, 4096)), compress_level=1)
    seeds, pixels = np.random.default_rng(0).uniform(0, 4096, (2000, 2)), np.indices((4096, 4096)).reshape(2, -1).T
    save_image(directory / "masks/a.png", (KDTree(seeds).query(pixels)[1] + 1).astype(np.uint16).reshape(4096, 4096))
    for descriptor in ("micrograph", "multiscale"):
        arguments = (directory / "in", directory / "s", "-d", descriptor)
        seconds, floor_seconds = time_interleaved(
            lambda arguments=arguments: time_extract(*arguments, "--masks", directory / "masks", "--regions"),
            lambda arguments=arguments: time_extract(*arguments),
        )
        print_row(f"`extract --regions`, 2000 in 4096×4096, `{descriptor}`", seconds, "the whole image", floor_seconds)


def link_million_files(root: Path, has_masks: bool) -> Path:
    """Create hard links to a few files, since only their names are listed."""
    for start in range(0, 10**6, 1000):
        names = [f"{i - i % 2}{'_mask' * (i % 2)}" if has_masks else i for i in range(start, start + 1000)]
        paths = [root / f"class{start // 10000}/tree{start // 1000 % 10}/{name}.png" for name in names]
        originals = (
            save_image(paths[0], make_texture(0)),
            save_image(paths[1], make_disc_mask() if has_masks else make_texture(1)),
        )
        for i, path in enumerate(paths[2:]):
            os.link(originals[i % 2], path)
    return root
