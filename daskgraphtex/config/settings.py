"""Settings, declared once as annotated class attributes.

SPEC strings, TOML tables, Python keywords and stored records all pass through `Settings.parse`. A setting's name is
thus also its flag, job key and stored key, and cannot change.
"""

import dataclasses
import difflib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeGuard, TypeVar, dataclass_transform, get_origin, get_type_hints

import pydantic

from ..errors import Refused

T = TypeVar("T")
Spec = str | Mapping[str, Any]


def _parse_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split("+")]
    return value if hasattr(value, "__iter__") else [value]


def _check_distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values or len(set(values)) < len(values):
        raise ValueError("should list one or more values, each once")
    return values


_LIST_PARSER = pydantic.BeforeValidator(_parse_list)  # lets a SPEC write a list as 1+2
DistinctValues = Annotated[tuple[T, ...], _LIST_PARSER, pydantic.AfterValidator(_check_distinct)]
PositiveInt = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, pydantic.Field(ge=0, lt=2**32)]


@dataclass_transform(eq_default=False)
class Settings:
    """The base of every class with settings. Each annotated attribute of a subclass is one setting.

    If a subclass defines `__init__`, each of its parameters is one, as in scikit-learn.
    """

    kind: ClassVar[str] = ""
    has_spec: ClassVar[bool] = True  # whether the command line accepts the result of `spec`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not _has_custom_init(cls):
            for name in inspect.get_annotations(cls).keys() & vars(cls).keys():
                if isinstance(default := vars(cls)[name], list | dict | set):  # each instance gets a copy
                    setattr(cls, name, dataclasses.field(default_factory=default.copy))
            dataclasses.dataclass(cls, repr=False, eq=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate and convert `values`. `Refused` names the key of each invalid one."""
        try:
            return cls(**dict(_get_validator(cls).model_validate(dict(values))))
        except pydantic.ValidationError as error:
            problems = "; ".join(_describe_problem(problem, list(cls.get_fields())) for problem in error.errors())
            raise Refused(f"{cls.kind or cls.__name__}: {problems}.") from None

    @classmethod
    def get_fields(cls) -> dict[str, pydantic.fields.FieldInfo]:
        """Return each setting's declaration, by name."""
        return _get_validator(cls).model_fields

    def to_dict(self) -> dict[str, Any]:
        """Return each setting's value, by name."""
        for name in (name for name in self.get_fields() if not hasattr(self, name)):
            raise Refused(f"{type(self).__name__}.__init__ should keep each setting: self.{name} = {name}.")
        return {name: getattr(self, name) for name in self.get_fields()}

    def copy_validated(self) -> Self:
        """Return a validated copy. By scikit-learn's convention, a constructor does not check its arguments."""
        return self.parse(self.to_dict())

    def spec(self) -> str:
        """Return the shortest SPEC that gives these settings."""
        fields = self.get_fields()
        return join_spec(
            self.kind, {key: value for key, value in self.to_dict().items() if value != fields[key].default}
        )


def _has_custom_init(cls: type) -> bool:
    """Return whether the nearest `__init__` was written by hand, and not generated from annotations."""
    base = next(base for base in cls.__mro__ if "__init__" in vars(base))
    return issubclass(base, Settings) and "__dataclass_fields__" not in vars(base)


def _build_validator(cls: Any) -> type[pydantic.BaseModel]:
    if _has_custom_init(cls):
        hints, parameters = get_type_hints(cls.__init__, include_extras=True), inspect.signature(cls).parameters
        if any(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in parameters.values()):
            raise Refused(f"{cls.__name__}.__init__ should name each setting, with no *args or **kwargs.")
        defaults = {name: ... if item.default is item.empty else item.default for name, item in parameters.items()}
    else:
        hints = get_type_hints(cls, include_extras=True)
        defaults = {field.name: _get_default(field) for field in dataclasses.fields(cls)}
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        hint = hints.get(name) or _infer_type(default)
        is_list = (get_origin(hint) or hint) in (list, tuple, set, Sequence)
        fields[name] = Annotated[hint, _LIST_PARSER] if is_list else hint, default
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return pydantic.create_model(cls.__name__, __config__=config, **fields)


_get_validator: Callable[[Any], type[pydantic.BaseModel]] = cache(_build_validator)


def _get_default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return ... if field.default is dataclasses.MISSING else field.default


def _infer_type(default: Any) -> Any:
    """Return the type of an unannotated setting. An integer `default` also allows floats."""
    if isinstance(default, list | tuple):
        item = _infer_type(default[0] if default else None)
        return list[item] if isinstance(default, list) else tuple[item, ...]  # type: ignore[valid-type]
    if isinstance(default, bool | float | str):
        return type(default)
    number = Annotated[int | float, pydantic.Field(union_mode="left_to_right")]
    return number if isinstance(default, int) else Annotated[Any, pydantic.BeforeValidator(_parse_literal)]


def _parse_literal(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def _describe_problem(problem: Mapping[str, Any], known_keys: list[str]) -> str:
    key = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return describe_unknown_name("key", key, known_keys)
    if problem["type"] == "missing":
        return f'"{key}" is missing'
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f'"{key}" {reason}, not {problem["input"]!r:.80}'


def describe_unknown_name(category: str, name: str, known_names: list[str]) -> str:
    """Return the phrase that rejects `name`, with the closest of `known_names` or else all of them."""
    matches = difflib.get_close_matches(name.lower(), known_names, n=1)
    hint = f'did you mean "{matches[0]}"?' if matches else f"known: {', '.join(known_names) or 'none'}"
    return f'unknown {category} "{name}" ({hint})'


def is_spec(value: object) -> TypeGuard[Spec]:
    """Return whether `value` is a SPEC string or its table, and not an object."""
    return isinstance(value, str | Mapping)


def split_spec(spec: Spec) -> tuple[str, dict[str, Any]]:
    """Return the kind and the unvalidated values of `kind:key=value,...`, or of a table with a `kind` key."""
    if not isinstance(spec, str):
        if not isinstance(spec, Mapping) or not isinstance(spec.get("kind"), str):
            raise Refused(f'{spec!r} should be a SPEC string, or a table with a "kind" key.')
        return spec["kind"], {key: value for key, value in spec.items() if key != "kind"}
    kind, _, assignments = spec.partition(":")
    values: dict[str, Any] = {}
    for assignment in filter(str.strip, assignments.split(",")):
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals or key in values:
            raise Refused(f'"{assignment}" in "{spec}" should be key=value, each key once, with + inside a list.')
        values[key] = value
    return kind.strip(), values


def join_spec(kind: str, values: Mapping[str, Any]) -> str:
    """Return the SPEC string of `kind` and `values`."""
    assignments = ",".join(f"{key}={format_spec_value(value)}" for key, value in values.items())
    return f"{kind}:{assignments}" if assignments else kind


def format_spec_value(value: Any) -> str:
    """Return `value` in the syntax of a SPEC."""
    if isinstance(value, list | tuple):
        return "+".join(map(format_spec_value, value))
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def parse_spec[S: Settings](spec: Spec | S, kinds: Mapping[str, type[S]], category: str) -> S:
    """Return the validated instance of the class in `kinds` that `spec` names. `category` is for the message."""
    if isinstance(spec, Settings):
        return spec.copy_validated()
    if isinstance(spec, str):
        _refuse_bare_value(spec, kinds)
    kind, values = split_spec(spec)
    if kind.lower() not in kinds:
        raise Refused(f"{describe_unknown_name(category, kind, list(kinds))}.")
    return kinds[kind.lower()].parse(values)


def _refuse_bare_value(spec: str, kinds: Mapping[str, type[Settings]]) -> None:
    """Refuse a SPEC such as kfold:5, and name the first key that accepts its value."""
    kind, _, value = (part.strip() for part in spec.partition(":"))
    if not value or {"=", ","} & {*value} or not (cls := kinds.get(kind.lower())):
        return
    for key in cls.get_fields():
        try:
            cls.parse({key: value})
        except Refused:
            continue
        raise Refused(f'"{value}" in "{spec}" needs its key, as in {kind}:{key}={value}.')
