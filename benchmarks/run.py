"""Time daskgraphtex beside its peers and floors, and print Markdown: python benchmarks/run.py [PART]..."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

# The part "gpu" runs only when it is named.
PARTS = (
    "kernels",
    "classifiers",
    "networks",
    "precision",
    "commands",
    "functions",
    "interfaces",
    "arrays",
    "scale",
    "million",
    "slides",
    "aerial",
    "collections",
    "accuracy",
    "duplicates",
    "overlaps",
    "auto",
    "run_and_audit",
    "maps",
    "map_speed",
    "volumes",
    "detection",
)

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for the references and the generated textures
    for part in sys.argv[1:] or PARTS:
        module = import_module(f"parts.{part}")
        print(f"\n## {module.__doc__}\n", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            module.run_benchmark(Path(directory))
