"""Saving dataclasses as JSON keys and arrays, and validating them on loading.

Each saved field declares its name in the file, so renaming the attribute does not change the format:

    @dataclass
    class Layer:
        gain: Annotated[PositiveFloat, Key("gain")]
        weights: Annotated[np.ndarray, Array("weights", "f", ("input", "unit"))]

A field with no declaration is not saved, and a field with a default may be absent from the file. Validation raises
`ValueError`.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import AfterValidator, Field, StrictFloat, StrictInt, TypeAdapter, ValidationError

type Shape = tuple[str | int, ...]


def require(condition: object, reason: str) -> None:
    """Raise `ValueError` with `reason` unless `condition` is true."""
    if not condition:
        raise ValueError(reason)


def _check_unique[T: Collection[object]](values: T) -> T:
    require(len(set(values)) == len(values), "should have no duplicates")
    return values


UNIQUE = AfterValidator(_check_unique)
Finite = Annotated[StrictFloat, Field(allow_inf_nan=False)]
PositiveFloat = Annotated[Finite, Field(gt=0)]
Fraction = Annotated[Finite, Field(ge=0, le=1)]
Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
Index = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Size = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Byte = Annotated[StrictInt, Field(ge=0, lt=2**8)]
DTYPE_NAMES = {"f": ("float32", "float64"), "i": ("int32", "int64"), "b": ("bool",)}


@dataclass(frozen=True)
class Key:
    """A field that is saved as the JSON key `name`. A dataclass is saved as a nested object."""

    name: str
    value_type: Any = None  # validates the value in place of the field's annotation


@dataclass(frozen=True)
class Array:
    """A field that is saved as the array `name`. With the shape `()` it loads as a Python scalar.

    A string in `shape` names a dimension, whose size is set by the caller or by the first field that has it.
    """

    name: str
    dtype_kinds: str  # the permitted values of `numpy.dtype.kind`
    shape: Shape | Callable[[dict[str, int]], Shape] = ()
    index_of: str | None = None  # the dimension that integer values are indices of
    is_positive: bool = False
    infinity: float | None = None  # the one non-finite value that is permitted
    can_be_empty: bool = False
    cast_to: type[np.floating] | None = None  # load as a C-contiguous array of this dtype

    def validate(self, array: np.ndarray, subject: str, sizes: dict[str, int]) -> np.ndarray:
        """Return `array` in native byte order, and add its dimensions to `sizes`. Errors start with `subject`."""
        dtype_names = [name for kind in self.dtype_kinds for name in DTYPE_NAMES[kind]]
        require(array.dtype.name in dtype_names, f"{subject} has dtype {array.dtype}, not {' or '.join(dtype_names)}")
        dimensions = self.shape(sizes) if callable(self.shape) else self.shape
        require(array.ndim == len(dimensions), f"{subject} has {array.ndim} dimensions, not {len(dimensions)}")
        shape = tuple(
            sizes.setdefault(dimension, size or int(not self.can_be_empty)) if isinstance(dimension, str) else dimension
            for dimension, size in zip(dimensions, array.shape, strict=True)
        )
        require(array.shape == shape, f"{subject} has shape {array.shape}, not {shape}")
        with np.errstate(over="ignore"):  # an overflow is refused below as not finite
            array = np.asarray(array, self.cast_to or array.dtype.newbyteorder("="), "C" if self.cast_to else "K")
        for extreme in (array.min(), array.max()) if array.size else ():  # both are NaN if any value is
            is_finite = np.isfinite(extreme) or extreme == self.infinity
            require(is_finite, f"{subject} holds {extreme}, which is not finite")
            require(extreme > 0 or not self.is_positive, f"{subject} holds {extreme}, which is not positive")
            if array.dtype.kind == "i":
                limit = sizes[self.index_of] if self.index_of else 2**31
                require(0 <= extreme < limit, f"{subject} holds {extreme}, outside the range 0 to {limit - 1}")
        return array


@cache
def _list_stored_fields(cls: Any) -> list[tuple[str, Key | Array, Any, bool]]:
    """Return the attribute name, declaration and annotation of each saved field, and whether it is required."""
    annotations = get_type_hints(cls, include_extras=True)
    return [
        (member.name, declaration, annotations[member.name], member.default is dataclasses.MISSING)
        for member in dataclasses.fields(cls)
        for declaration in get_args(annotations[member.name])
        if isinstance(declaration, Key | Array)
    ]


_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass
class StoredFields:
    """The JSON keys and the arrays of one file. Loading pops them, so whatever remains is unknown to this release."""

    keys: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    key_prefix: str = ""  # the path of a nested object, for messages

    def add(self, instance: Any, array_prefix: str = "") -> None:
        """Add the declared fields of the dataclass `instance`. A key that is NaN is left out, since JSON has none."""
        for attribute, declaration, *_ in _list_stored_fields(instance.__class__):
            value = getattr(instance, attribute)
            if isinstance(declaration, Array):
                self.arrays[array_prefix + declaration.name] = np.asarray(value)
            elif dataclasses.is_dataclass(value):
                StoredFields(self.keys.setdefault(declaration.name, {}), self.arrays).add(value, array_prefix)
            elif not (isinstance(value, float) and math.isnan(value)):
                self.keys[declaration.name] = value

    def pop(self, cls: Any, array_prefix: str = "", sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
        """Remove and validate the declared fields of the dataclass `cls`, and return them by attribute name.

        `sizes` gives the dimensions that are known in advance.
        """
        values, sizes = {}, dict(sizes or {})
        for attribute, declaration, annotation, is_required in _list_stored_fields(cls):
            if isinstance(declaration, Key):
                if is_required or declaration.name in self.keys:
                    values[attribute] = self.pop_key(declaration.name, declaration.value_type or annotation)
            elif (name := array_prefix + declaration.name) in self.arrays:
                array = declaration.validate(self.arrays.pop(name), f'array "{name}"', sizes)
                values[attribute] = array if array.ndim else array.item()
            else:
                require(not is_required, f'array "{name}" is missing')
        return values

    def pop_key(self, name: str, value_type: Any) -> Any:
        """Remove the JSON key `name`, and return its value validated as `value_type`."""
        path = self.key_prefix + name
        require(name in self.keys, f'key "{path}" is missing')
        value = self.keys.pop(name)
        bare_type = get_args(value_type)[0] if get_origin(value_type) is Annotated else value_type
        options = get_args(bare_type) if get_origin(bare_type) is Union else (bare_type,)
        if dataclasses.is_dataclass(nested_class := options[0]):
            if value is None and type(None) in options:
                return None
            require(isinstance(value, dict), f'key "{path}" is invalid (should be an object): {value!r:.60}')
            values = StoredFields(value, self.arrays, f"{path}.").pop(nested_class)
            StoredFields(value, key_prefix=f"{path}.").check_empty()  # the arrays are the whole file's
            return options[0](**values)
        try:
            return _get_adapter(value_type).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            path, reason = ".".join([path, *map(str, problem["loc"])]), problem["msg"].removeprefix("Value error, ")
            raise ValueError(f'key "{path}" is invalid ({reason}): {problem["input"]!r:.60}') from None

    def check_empty(self) -> None:
        """Raise `ValueError` if any key or array has not been popped."""
        names = [*(f'key "{self.key_prefix}{key}"' for key in self.keys), *(f'array "{name}"' for name in self.arrays)]
        if names:
            raise ValueError(f"{names[0]} is unknown to this release")
