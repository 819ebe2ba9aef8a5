"""The `Descriptor` interface, the registry that resolves a SPEC to one, and the recording of its settings."""

import hashlib
import inspect
import json
import os
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module, invalidate_caches
from itertools import batched, chain, islice
from math import prod
from operator import length_hint
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray

from ..config.options import Device, ReadOptions
from ..config.settings import Settings, Spec, describe_unknown_name, split_spec
from ..config.sklearn_bases import BaseEstimator, TransformerMixin
from ..errors import BadImage, Refused, require_extra
from ..formatting import format_count
from ..gpu.client import GpuClient
from ..gpu.protocol import Gpu
from ..images.arrays import split_images, to_picture
from ..images.image import Picture
from ..images.source import ImageSource, open_picture, read_shape
from ..images.volume_picture import VolumePicture
from ..images.volume_source import is_declared_volume
from ..io.storage import PathLike, resolve_location
from .gpu import BatchFunction, GpuVerifier, Workload, check_row, parse_device, select_local_gpu, take_group
from .record import READ_OPTION_PREFIX, DescriptorRecord, find_record_differences, parse_read_options

ImageLike = PathLike | PIL.Image.Image | ArrayLike | Picture
# The registry. Each class is in the module that is named for its kind, which is imported on first use.
BUILT_IN_DESCRIPTORS = {
    "micrograph": "Micrograph",
    "multiscale": "Multiscale",
    "structure": "Structure",
    "visgraphnet": "VisGraphNet",
    "backbone": "Backbone",
    "lbp": "LBP",
    "glcm": "GLCM",
}
NO_VOLUME_FORM_MESSAGE = (
    'The descriptor "{}" has no 3-D form, and the input is volumes. Use multiscale or micrograph, or describe one '
    "slice of each volume with --page N."
)
_source_hashes: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_pickle_lock = threading.Lock()


class NoVolumeFormError(Refused):
    """A descriptor that is defined only for 2-D images was given volumes."""


class Descriptor(TransformerMixin, BaseEstimator, Settings):
    """A method with its settings, and a scikit-learn transformer.

    A subclass declares its settings as annotated attributes or as the parameters of `__init__`, and defines
    `feature_names` and `describe`.
    """

    version: ClassVar[int] = 1  # incremented whenever the same settings give different values
    extra: ClassVar[str | None] = None  # the package extra that it requires
    needs_brightness: ClassVar[bool] = False  # whether the features depend on absolute levels
    sees_colour: ClassVar[bool] = True  # whether a colour image and its grey copy can differ
    batch: ClassVar[int] = 1  # the preferred number of pictures for `describe_batch`
    summary_blocks: ClassVar[tuple[str, ...]] = ()  # blocks that LDA shrinks separately from the others
    memory: ClassVar[int] = 400 * 2**20  # bytes that a worker needs
    gpu_modules: ClassVar[tuple[str, ...]] = ()  # the modules that `prepare_gpu` needs; empty without GPU support
    gpu_batch_size: ClassVar[int] = 1
    min_gpu_pixels: ClassVar[int] = 0  # the function from `prepare_gpu` leaves smaller pictures to the CPU
    gpu_startup_seconds: ClassVar[float] = 6.0  # a GPU is used only if it saves more than this

    def feature_names(self) -> list[str]:
        """Return one name for each feature. The part before the first dot is the feature's block."""
        raise NotImplementedError(f"{type(self).__name__} must define feature_names")

    def feature_blocks(self) -> list[str]:
        """Return the block of each feature."""
        return [name.partition(".")[0] for name in self.feature_names()]

    def describe(self, picture: Picture) -> ArrayLike:
        """Return the features of `picture`, in the order of `feature_names`."""
        raise NotImplementedError(f"{type(self).__name__} must define describe")

    def describe_volume(self, picture: VolumePicture) -> ArrayLike:
        """Return the features of a volume, as `describe` does of an image. Without this, volumes are refused."""
        raise NoVolumeFormError(NO_VOLUME_FORM_MESSAGE.format(self.spec()))

    def check_volume_form(self) -> None:
        """Refuse volumes unless `describe_volume` is defined, and no subclass overrides only `describe`."""
        definitions = [vars(cls).keys() & {"describe", "describe_volume"} for cls in _list_user_classes(type(self))]
        is_overridden = next(filter(None, definitions), None) == {"describe"}
        if is_overridden or type(self).describe_volume is Descriptor.describe_volume:
            raise NoVolumeFormError(NO_VOLUME_FORM_MESSAGE.format(self.spec()))

    def describe_batch(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Return one row of features for each of `pictures`."""
        return np.array([self.describe(picture) for picture in pictures])

    def estimate_seconds(self, pixel_count: Any) -> Any:
        """Estimate one picture's time on one core, to size partitions and chunks. `pixel_count` may be an array."""
        return 3e-4 + 1e-7 * pixel_count

    def estimate_gpu_seconds(self, pixel_count: Any) -> Any:
        """Estimate one picture's time in the GPU server. `pixel_count` may be an array."""
        raise NotImplementedError

    def prepare_gpu(self, gpu: Gpu) -> BatchFunction:
        """Set up `gpu`, and return the equivalent of `describe_batch` on it."""
        raise NotImplementedError

    def verify_gpu_row(self, gpu: Gpu, picture: Picture, features: np.ndarray) -> None:
        """Recompute `picture` on the CPU, and raise `GpuMismatchError` if the `features` from `gpu` differ."""
        check_row(features, self.describe_batch([picture])[0])

    def provenance(self) -> dict[str, str]:
        """Return what determines the values besides the settings, such as a hash of weights. This may download them."""
        return {}

    def get_gpu_provenance(self, gpu: Gpu) -> dict[str, str]:
        """Return the provenance of what the server of `gpu` has loaded."""
        return self.provenance()

    def compile(self) -> None:
        """Compile any kernels. The client calls this first, so that workers on its machine find them cached."""

    def load(self) -> None:
        """Load any resources into this process. An error here stops the run, and fails no image."""

    def fit(self, X: object = None, y: object = None) -> Self:
        """Validate the settings. A descriptor has no learned parameters."""
        self.copy_validated()
        return self

    def transform(self, X: ImageLike | Iterable[ImageLike], *, device: Device = "auto") -> NDArray[np.float32]:
        """Return a row of features for each array, Pillow image or path in `X`.

        `daskgraphtex.describe` does the same with coordinates, and can be lazy.
        """
        descriptor, images = self.copy_validated(), iter(all_images := split_images(X))
        rows = [np.empty((0, len(descriptor.feature_names())), np.float32)]
        first_batch = list(islice(images, self.batch))
        image_count = max(length_hint(all_images), len(first_batch))
        workload = Workload(descriptor, estimate_pixel_count(first_batch[0]) if image_count > 1 else 0, image_count)
        gpus, images = select_local_gpu(workload, parse_device(device)), chain(first_batch, images)
        describe = partial(descriptor._describe_verified, gpus) if gpus else descriptor.describe_batch
        while True:
            with ExitStack() as stack:
                first_index = sum(map(len, rows))
                pictures = _load_pictures(images, stack, first_index)
                if not (batch := take_group(pictures) if gpus else list(islice(pictures, self.batch))):
                    return np.concatenate(rows, dtype=np.float32)
                try:
                    rows.append(describe_pictures(descriptor, batch, describe))
                except BadImage as error:
                    subject = "Image" if len(batch) == 1 else "In the batch from image"
                    raise BadImage(f"{subject} {first_index}: {error}.") from None

    def _describe_verified(self, gpu_client: GpuClient, pictures: Sequence[Picture]) -> np.ndarray:
        """Return the GPU's features of `pictures` if they pass verification, and otherwise the CPU's."""
        verifier = GpuVerifier(gpu_client, self)
        rows = list(map(verifier.describe_batch, batched(pictures, self.gpu_batch_size, strict=False)))
        if not verifier.verify():
            rows = list(map(self.describe_batch, batched(pictures, self.batch, strict=False)))
        return np.concatenate(rows)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return `feature_names` as scikit-learn expects them."""
        return np.array(self.copy_validated().feature_names(), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


def describe_pictures(
    descriptor: Descriptor, pictures: Sequence[Picture], describe_images: BatchFunction
) -> np.ndarray:
    """Return the features of `pictures`: of images from `describe_images`, and of volumes from the CPU."""
    if not (volumes := [picture for picture in pictures if isinstance(picture, VolumePicture)]):
        return describe_images(pictures)
    descriptor.check_volume_form()
    if len(volumes) < len(pictures):
        raise Refused("The features of 2-D images and of volumes cannot be compared. Describe them separately.")
    return np.array([descriptor.describe_volume(volume) for volume in volumes])


def estimate_pixel_count(image: Any) -> int:
    """Estimate the pixel count of a path, a Pillow image or an array, without decoding it."""
    if isinstance(image, str | os.PathLike):
        return prod(read_shape(ImageSource(resolve_location(image))))
    if isinstance(image, PIL.Image.Image | Picture):
        return image.height * image.width
    return prod(sorted(getattr(image, "shape", ()))[-2:])


def _load_pictures(images: Iterator[ImageLike], stack: ExitStack, first_index: int) -> Iterator[Picture]:
    """Yield the picture of each image, with any file open until `stack` closes. Errors count from `first_index`."""
    for index, image in enumerate(images, first_index):
        try:
            if isinstance(image, str | os.PathLike):
                yield _open_picture_or_volume(ImageSource(resolve_location(image)), stack)
            else:
                yield to_picture(image)
        except BadImage as error:
            raise BadImage(f"Image {index}: {error}.") from None


def _open_picture_or_volume(source: ImageSource, stack: ExitStack) -> Picture:
    try:
        return stack.enter_context(open_picture(source, ReadOptions()))
    except BadImage:
        if not is_declared_volume(source):
            raise
    return stack.enter_context(open_picture(source, ReadOptions(volumes=True)))


class RecordedDescriptor(NamedTuple):
    """A descriptor with its record, its number of features, and the GPU that computes it, if any."""

    descriptor: Descriptor
    record: DescriptorRecord
    feature_count: int
    gpus: GpuClient | None = None

    @classmethod
    def from_descriptor(cls, descriptor: Descriptor, read_options: ReadOptions) -> RecordedDescriptor:
        names = descriptor.feature_names()
        if not names or len(set(names)) < len(names):
            raise Refused(f"{type(descriptor).__name__}.feature_names should give one distinct name per feature.")
        return cls(descriptor, create_record(descriptor, read_options), len(names))

    @property
    def batch_size(self) -> int:
        """The preferred number of pictures for `describe`."""
        return self.descriptor.gpu_batch_size if self.gpus else self.descriptor.batch

    def estimate_seconds(self, pixel_count: Any) -> Any:
        """Estimate the time of `describe` for one picture. `pixel_count` may be an array."""
        return (self.descriptor.estimate_gpu_seconds if self.gpus else self.descriptor.estimate_seconds)(pixel_count)

    def load(self) -> dict[str, str]:
        """Prepare this process and any GPU, and return the provenance of whichever will compute."""
        descriptor, get_provenance = self.descriptor, lambda gpu, _: self.descriptor.get_gpu_provenance(gpu)
        descriptor.compile()
        provenance = self.gpus.run(descriptor.spec(), descriptor.prepare_gpu, get_provenance) if self.gpus else None
        if provenance is not None:
            return provenance
        descriptor.load()
        return descriptor.provenance()

    def describe(self, pictures: Sequence[Picture], verifier: GpuVerifier | None = None) -> np.ndarray:
        """Return float32 features of shape (len(`pictures`), `feature_count`). Any other shape raises `Refused`.

        The GPU is used only through a `verifier`.
        """
        rows = describe_pictures(self.descriptor, pictures, (verifier or self.descriptor).describe_batch)
        if (features := np.asarray(rows, np.float32)).shape != (len(pictures), self.feature_count):
            expected = format_count(self.feature_count, "feature")
            raise Refused(f"{self.record['descriptor']} names {expected}, but gave {features.shape[1:]}.")
        return features

    def __reduce__(self) -> Any:
        """Pickle a user's class by value, since a worker could lack its module or have another version of it."""
        with _pickle_lock, ExitStack() as stack:
            for name in {cls.__module__ for cls in _list_user_classes(type(self.descriptor))}:
                if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return _load_pickled_descriptor, (cloudpickle.dumps(tuple(self)),)


def _load_pickled_descriptor(data: bytes) -> RecordedDescriptor:
    return RecordedDescriptor(*cloudpickle.loads(data))


def resolve_descriptors(
    specs: Iterable[Spec | Descriptor] | Mapping[str, Descriptor] | str | Descriptor, base: PathLike = "."
) -> dict[str, Descriptor]:
    """Return validated descriptors by their names in a store. Paths and modules are relative to directory `base`."""
    specs = [specs] if isinstance(specs, str | Descriptor) else specs
    entries = specs.items() if isinstance(specs, Mapping) else [(None, spec) for spec in specs]
    class_counts, descriptors = Counter(type(spec) for _, spec in entries), dict[str, Descriptor]()
    for key, spec in entries:
        if isinstance(spec, Descriptor):
            cls, values = type(spec), spec.to_dict()
        else:
            kind, values = split_spec(spec)
            cls = find_descriptor_class(kind, base)
        name = cls.kind if is_built_in(cls) else cls.__name__.lower()
        if class_counts[cls] > 1 and isinstance(spec, Descriptor):  # instances of one class are named by their settings
            name = re.sub(r"[^A-Za-z0-9]+", "_", f"{name} {spec.spec().partition(':')[2]}").strip("_")[:64]
        name = str(key or values.pop("name", name))
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
            raise Refused(f'"{name}" cannot name a descriptor. Use a letter, then letters, digits, "_" and "-".')
        if name.lower() in map(str.lower, descriptors):
            raise Refused(f'Two descriptors are named "{name}". Add name=... to a SPEC, or pass {{name: descriptor}}.')
        if values.get("weights") and is_built_in(cls):
            values["weights"] = resolve_location(str(values["weights"]), base)
        descriptors[name] = cls.parse(values)
        if cls.extra:
            require_extra(cls.extra, f'The descriptor "{name}"')
    if not descriptors:
        raise Refused("No descriptor was given. Name one, such as micrograph.")
    return descriptors


def find_descriptor_class(kind: str, base: PathLike = ".") -> type[Descriptor]:
    """Import the class of `kind`, a built-in name or `module.Class`. The module may be in the directory `base`."""
    if class_name := BUILT_IN_DESCRIPTORS.get(kind.lower()):
        return getattr(import_module(f".{kind.lower()}", __package__), class_name)
    module_name, _, class_name = kind.rpartition(".")
    if not module_name:
        problem = describe_unknown_name("descriptor", kind, list(BUILT_IN_DESCRIPTORS))
        raise Refused(f"{problem}. Name a custom descriptor as module.Class.")
    original_length, directory = len(sys.path), resolve_location(base)
    sys.path.append(directory)
    invalidate_caches()
    try:
        cls = getattr(import_module(module_name), class_name)
    except Exception as error:
        frame = next((f for f in reversed(traceback.extract_tb(error.__traceback__)) if f.name == "<module>"), None)
        hint = f"In {frame.filename}, line {frame.lineno}" if frame else "Run from its directory, or install it"
        raise Refused(f"Cannot import {kind}: {type(error).__name__}: {error}. {hint}.") from error
    finally:  # entries that existed before, or that the module added, stay
        sys.path[original_length:] = [path for path in sys.path[original_length:] if path != directory]
    if not (inspect.isclass(cls) and issubclass(cls, Descriptor)):
        raise Refused(f"{kind} should be a subclass of daskgraphtex.Descriptor.")
    return cls


def is_built_in(cls: type) -> bool:
    """Return whether the descriptor class `cls` is defined in this package."""
    return cls.__module__.startswith(f"{__package__}.")


def _list_user_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if issubclass(base, Descriptor) and not is_built_in(base)]


def _get_import_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _hash_source(cls: type) -> str:
    """Return a hash of the modules that define a user's `cls`, as they were at the first call."""
    if cls not in _source_hashes:
        digest = hashlib.sha256()
        for base in _list_user_classes(cls):
            path = getattr(sys.modules[base.__module__], "__file__", None)
            digest.update(Path(path).read_bytes().replace(b"\r\n", b"\n") if path else cloudpickle.dumps(base))
        _source_hashes[cls] = digest.hexdigest()[:16]
    return _source_hashes[cls]


def get_loaded_class(kind: str) -> type[Descriptor] | None:
    """Return the user's class whose import path is `kind`, if this process has recorded it."""
    return next((cls for cls in reversed([*_source_hashes]) if _get_import_path(cls) == kind), None)


def create_record(descriptor: Descriptor, read_options: ReadOptions) -> DescriptorRecord:
    """Return everything that determines the values of `descriptor`, normalised by a round trip through JSON."""
    cls = type(descriptor)
    kind, version = (cls.kind, cls.version) if is_built_in(cls) else (_get_import_path(cls), _hash_source(cls))
    reading = {READ_OPTION_PREFIX + key: value for key, value in read_options.to_descriptor_record().items()}
    record = descriptor.to_dict() | descriptor.provenance() | reading | {"descriptor": kind, "version": version}
    return json.loads(json.dumps(record, default=str))


def rebuild_descriptor(record: DescriptorRecord) -> Descriptor:
    """Return the descriptor that reproduces `record`, or raise `Refused` if this installation's differs."""
    cls = get_loaded_class(record["descriptor"]) or find_descriptor_class(record["descriptor"])
    descriptor = cls.parse({key: record[key] for key in cls.get_fields() if key in record})
    if changed_keys := find_record_differences(record, create_record(descriptor, parse_read_options(record))):
        raise Refused(
            f"These features came from {record['descriptor']} with another {' and '.join(changed_keys)} than is "
            "installed here. Use the installation that made them, or extract them again with --replace."
        )
    return descriptor
