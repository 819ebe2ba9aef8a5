"""Measure how long a stored descriptor takes for one of the store's images, on one core of this machine."""

import math
import time

import numpy as np
from threadpoolctl import threadpool_limits

from ..datasets.collection import iter_sources, sample_indices
from ..errors import BadImage, Refused
from ..features.pipeline import FeaturePipeline
from ..features.queries import find_usable_rows
from ..features.selection import Selection
from ..images.source import open_picture
from ..store.table import StoreTable
from .augmented_features import load_stored_collection

SAMPLE_SIZE = 8


def measure_milliseconds_per_image(table: StoreTable, name: str) -> float:
    """Return the mean CPU time of the descriptor `name`, without decoding; NaN if it or its images are missing."""
    header, seconds = table.store.header, []
    try:
        rows = find_usable_rows(table, [name])[0]
        collection = load_stored_collection(table.store, rows[np.append(0, sample_indices(len(rows), SAMPLE_SIZE))])
        pipeline = FeaturePipeline.from_selection(Selection.parse(table, name).parts, (), header.float_white)
        with threadpool_limits(1, "blas"):
            for source, tile in iter_sources(collection.root, collection.rows):
                with open_picture(source, pipeline.read_options, header.regions) as image:
                    picture, start_time = collection.tiling.extract_tile(image, tile), time.process_time()
                    next(pipeline.iter_features([picture]))
                    seconds.append(time.process_time() - start_time)
    except Refused, BadImage, OSError:
        return math.nan
    return 1000 * float(np.mean(seconds[1:]))  # the first call also loads and compiles
