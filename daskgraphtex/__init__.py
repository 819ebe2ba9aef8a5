"""Texture recognition on Dask and Zarr.

Names load on first use, so that the command line starts quickly.
"""

lazy from .api.audit import Audit, audit
lazy from .api.compare import Comparison, compare
lazy from .api.demo import demo
lazy from .api.detect import detect
lazy from .api.evaluate import evaluate
lazy from .api.export import export
lazy from .api.extract import extract
lazy from .api.maps import map_images
lazy from .api.open_image import open_image
lazy from .api.outcome import Outcome
lazy from .api.run import run
lazy from .api.score import score
lazy from .api.similar import similar
lazy from .api.train import train
lazy from .api.train_detector import train_detector
lazy from .api.train_map import train_map
lazy from .api.treatments import compare_predictions
lazy from .dense.detection.results import Detections, DetectionScores
lazy from .dense.fractions import Maps
lazy from .dense.measurement import MapScores
lazy from .descriptors.backbone import Backbone
lazy from .descriptors.base import Descriptor
lazy from .descriptors.glcm import GLCM
lazy from .descriptors.lbp import LBP
lazy from .descriptors.micrograph import Micrograph
lazy from .descriptors.multiscale import Multiscale
lazy from .descriptors.structure import Structure
lazy from .descriptors.visgraphnet import VisGraphNet
lazy from .errors import BadImage, DamagedStore, Refused
lazy from .estimators.lda import LDA
lazy from .estimators.svm import SVM
lazy from .evaluation.metrics import Evaluation
lazy from .evaluation.results import DescriptorInfo, StoreInfo, info, results
lazy from .evaluation.treatments import TreatmentComparison
lazy from .execution.session import DaskClient
lazy from .features.arrays import describe, describe_windows
lazy from .images.image import Picture, Strip
lazy from .kernels.visibility import visibility_degrees
lazy from .models.detector import Detector
lazy from .models.image_model import Model
lazy from .models.pixel_model import MapModel
lazy from .models.registry import load_model
lazy from .report.page import write_report
lazy from .store.dataset import open_store
lazy from .store.extraction.execute import Extraction
lazy from .store.verify import Damage, verify

__version__ = "0.3.0"
__all__ = [
    "GLCM",
    "LBP",
    "LDA",
    "SVM",
    "Audit",
    "Backbone",
    "BadImage",
    "Comparison",
    "Damage",
    "DamagedStore",
    "DaskClient",
    "Descriptor",
    "DescriptorInfo",
    "DetectionScores",
    "Detections",
    "Detector",
    "Evaluation",
    "Extraction",
    "MapModel",
    "MapScores",
    "Maps",
    "Micrograph",
    "Model",
    "Multiscale",
    "Outcome",
    "Picture",
    "Refused",
    "StoreInfo",
    "Strip",
    "Structure",
    "TreatmentComparison",
    "VisGraphNet",
    "audit",
    "compare",
    "compare_predictions",
    "demo",
    "describe",
    "describe_windows",
    "detect",
    "evaluate",
    "export",
    "extract",
    "info",
    "load_model",
    "map_images",
    "open_image",
    "open_store",
    "results",
    "run",
    "score",
    "similar",
    "train",
    "train_detector",
    "train_map",
    "verify",
    "visibility_degrees",
    "write_report",
]
