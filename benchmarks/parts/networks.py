"""Networks, on both cores, start-up included"""

import shutil
from pathlib import Path

from .tools import find_dataset, measure_command, print_header, print_row, time_command, time_script

PEER_SCRIPT = """
import sys, pathlib, numpy as np, timm, torch, ts2vg
from PIL import Image
model = timm.create_model("vgg16.tv_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)
mean, std = (np.float32(model.pretrained_cfg[key]) for key in ("mean", "std"))
for file in pathlib.Path(sys.argv[1]).glob("*/*.jpg"):
    x = (np.float32(Image.open(file).convert("RGB").resize((224, 224), Image.BICUBIC)) / 255 - mean) / std
    y = model(torch.from_numpy(x).permute(2, 0, 1).contiguous()[None])[0].double().numpy()
    np.sort(ts2vg.HorizontalVG().build(y, only_degrees=True).degrees)
"""
FORWARD_PASS_SCRIPT = """
import sys, timm, torch
model = timm.create_model("vgg16.tv_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)
model, x = (tensor.to(memory_format=torch.channels_last) for tensor in (model, torch.randn(10, 3, 224, 224)))
for _ in range(int(sys.argv[1]) // 10 // int(sys.argv[-1])):
    model(x)
"""


def run_benchmark(directory: Path) -> None:
    images = directory / "images"
    for name in sorted(path.name for path in find_dataset("fmd").iterdir())[:5]:
        shutil.copytree(find_dataset("fmd") / name, images / name)
    seconds, memory = measure_command("extract", images, directory / "vgg", "-d", "visgraphnet")
    print_header()
    print_row(
        f"`extract -d visgraphnet`, 500 FMD images; {memory}",
        seconds,
        "timm image by image, then ts2vg",
        time_script(PEER_SCRIPT, images),
    )
    print_row("the same", seconds, "bare batched forward pass", time_script(FORWARD_PASS_SCRIPT, 500, copies=2))
    for index, spec in enumerate(("backbone", "visgraphnet:precision=bfloat16", "backbone:precision=bfloat16")):
        print_row(
            f"`extract -d {spec}`",
            time_command("extract", images, directory / str(index), "-d", spec),
            "`visgraphnet`",
            seconds,
        )
