"""A million images of 32×32, start-up included"""

from pathlib import Path

from .tools import generate_collection, measure_command, print_header, print_row, time_best, time_script

READ = """
import sys, xarray
xarray.open_zarr(sys.argv[1]).micrograph.data.map_blocks(lambda block: block[:1, :1], chunks=(1, 1)).compute()
"""
DUPLICATES = """
import sys
from daskgraphtex.store import reader, table
table.find_duplicate_rows(reader.Store.open(sys.argv[1]))
"""
EVALUATE = """
import sys, distributed, daskgraphtex as dgt
options = dict(n_workers=2, threads_per_worker=1, memory_limit="1GB", host="127.0.0.1", dashboard_address="127.0.0.1:0")
with distributed.Client(**options) as client:
    before = set(client.nthreads())
    source = dgt.open_store(sys.argv[1]).isel(image=slice(1, None)) if sys.argv[3] == "Dataset" else sys.argv[1]
    assert dgt.evaluate(source, protocol=sys.argv[2])[0].rows >= 999_999
    assert set(client.nthreads()) == before, "a worker was restarted"
"""


def run_benchmark(directory: Path) -> None:
    smaller_collection, images = (
        generate_collection(directory / str(count), count, [(32, 32)], 9) for count in (100_000, 1_000_000)
    )
    store = directory / "store.zarr"
    tenth_seconds, _ = measure_command("extract", smaller_collection, directory / "few.zarr")
    seconds, memory = measure_command("extract", images, store)
    print_header()
    print_row(f"`extract`; {memory}", seconds, "ten times a run of 100,000", 10 * tenth_seconds)
    print_row("finding its duplicates", time_script(DUPLICATES, store), "`extract`", seconds)
    measure_queries(directory, store)


def measure_queries(directory: Path, store: Path) -> None:
    read_seconds = time_best(lambda: time_script(READ, store), 2)
    for protocol, source in (("loo", "path"), ("kfold", "path"), ("kfold", "Dataset")):
        seconds = time_script(EVALUATE, store, protocol, source)
        print_row(
            f"`evaluate()`, `{protocol}`, of its {source}, on two workers of 1 GB",
            seconds,
            "one plain read by xarray",
            read_seconds,
        )
    for name, *arguments in (
        ("similar", "c0001/0000001.png"),
        ("info",),
        ("verify",),
        ("export", directory / "out.npz"),
        ("report", "-o", directory / "out.html"),
    ):
        seconds, memory = min(measure_command(name, store, *arguments) for _ in range(2))
        print_row(f"`{name}`; {memory.partition(',')[0]}", seconds, "the same read", read_seconds)
