"""Descriptors that fail on a black image, as a faulty decoder would."""

import ctypes
import time
from pathlib import Path

import numpy as np

import daskgraphtex as dgt


class Mean(dgt.Descriptor):
    fault: str = ""  # crash, hang, raise or memory
    pause: float = 0  # seconds per image
    only_if: str = ""  # fail only while this file exists

    def feature_names(self):
        return ["mean.0", "mean.1"]

    def estimate_seconds(self, pixel_count):
        return self.pause + 1e-7 * pixel_count

    def describe(self, picture):
        grey = picture.whole().grey()
        time.sleep(self.pause)
        if not grey.any() and Path(self.only_if).exists():
            if self.fault == "crash":
                ctypes.string_at(0)
            if self.fault == "hang":
                time.sleep(3600)
            if self.fault == "raise":
                raise ZeroDivisionError("no luck")
            arrays = []
            while self.fault == "memory" and len(arrays) < 200:
                arrays.append(np.ones(2**22))
                time.sleep(0.02)
        return np.array([grey.mean(), grey.std()])


class Corner(dgt.Descriptor):
    """Reads one pixel, however large the image."""

    memory = 2**28

    def feature_names(self):
        return ["corner.0"]

    def describe(self, picture):
        return picture.crop(0, 0, 1, 1).whole().grey().ravel()
