"""Row selection: the `--where` language, which is parsed and never executed, and the rows that a command can use."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import Any

import numpy as np
import pandas as pd

from ..config.settings import describe_unknown_name
from ..datasets.layouts import SPLIT_ALIASES
from ..errors import Refused
from ..formatting import format_list
from .table import FeatureTable
from .targets import list_target_columns, parse_numbers

COMPARISONS: dict[type, Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
EXAMPLE_QUERY = "label in [oak, ash] and (width >= 128 or group != 'site 2') and image ~ north/*"
FORMAT_ALIASES = {
    **dict.fromkeys(("jpg", "jpe", "jfif"), "jpeg"),
    **dict.fromkeys(("tif", "btf", "svs"), "tiff"),
    **dict.fromkeys(("jp2", "j2k", "jpx", "jpf", "jpeg 2000"), "jpeg2000"),
    **dict.fromkeys(("pbm", "pgm", "pnm", "pfm"), "ppm"),
    **{"heif": "heic", "hif": "heic", "dib": "bmp", "ras": "sun"},
}
VALUE_ALIASES = {"format": FORMAT_ALIASES, "split": SPLIT_ALIASES}  # these columns also match in any case
_QUOTED = r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")  # 007 is text
# The alternatives are quoted text or a list, which stays as it is; a comparison; and a decimal comma.
_TOKEN = re.compile(
    rf"""(?P<verbatim>{_QUOTED}|\bin\s*[(\[{{](?:{_QUOTED}|[^)\]}}'"])*)
    |\b(?P<column>[^\W\d]\w*)\s*(?P<symbol>!?~|[!=]?=)\s*(?P<value>{_QUOTED}|[^\s()'"=~][^\s()'"]*+(?!['"]))
    |(?<=\d),(?=\d)""",
    re.VERBOSE,
)
EXCLUSION_REMEDIES = {
    "pending": "Run extract again to finish them.",
    "failed": "Run info for the reasons.",
    "file has gone": "Run extract with the directory that holds the images now.",
}


def find_usable_rows(
    table: FeatureTable,
    descriptor_names: Iterable[str],
    where: str | None = None,
    exclusions: dict[str, np.ndarray] | None = None,
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the indices of the rows that satisfy `where` and have all the descriptors, and `{reason: excluded_count}`.

    `exclusions` holds masks of further rows to exclude, by reason. A row counts under the first reason that applies.
    """
    masks = {"not selected": ~match_rows(table, where)} if where else {}
    is_usable, counts = np.ones(table.row_count, bool), {}
    for reason, is_excluded in (masks | table.find_excluded_rows(descriptor_names) | (exclusions or {})).items():
        if count := int((is_usable & is_excluded).sum()):
            counts[reason] = count
            is_usable &= ~is_excluded
    if is_usable.any():
        return np.flatnonzero(is_usable), counts
    if list(counts) == ["not selected"]:
        raise Refused(f"No row of {table.name} satisfies --where {where}. Check its values.")
    reasons = "; ".join(f"{reason}: {count}" for reason, count in counts.items()) or "it has none"
    remedies = {"no label": _format_labelling_advice(table)} | EXCLUSION_REMEDIES
    remedy = next((remedy for reason, remedy in remedies.items() if reason in counts), "")
    raise Refused(f"No row of {table.name} can be used ({reasons}). {remedy}".rstrip())


def _format_labelling_advice(table: FeatureTable) -> str:
    """Return the remedy for unlabelled rows, naming any columns that could be predicted instead."""
    method = "by subdirectories, a manifest or --label-pattern" if table.has_files else 'in a coordinate named "label"'
    if not (columns := list_target_columns(table)):
        return f"Give labels {method}."
    listing = f" The columns are {format_list(columns, 10)}." if len(columns) > 1 else ""
    return f"Give labels {method}, or predict a column, as with --target {columns[0]}.{listing}"


def match_rows(table: FeatureTable, expression: str) -> np.ndarray:
    """Return a mask of the rows that satisfy `expression`. A text column that is compared with a number is parsed."""
    try:
        source = _TOKEN.sub(lambda token: _translate_token(token, table.columns), expression.strip())
        return np.asarray(_QueryEvaluator(table).evaluate(ast.parse(source, mode="eval").body), bool)
    except Refused:
        raise
    except SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError:
        raise Refused(f"Cannot read --where {expression[:200]}. Write conditions such as: {EXAMPLE_QUERY}") from None


def _translate_token(token: re.Match[str], columns: list[str]) -> str:
    """Rewrite `=`, `~`, unquoted values and decimal commas in Python's syntax."""
    column, symbol, value = token.group("column", "symbol", "value")
    if not column:
        return token["verbatim"] or "."
    is_quoted = value[0] in "'\""
    if not is_quoted and not _NUMBER.fullmatch(value) and re.search("[,;&|<>=]", value):
        raise SyntaxError  # `label!=oak,ash` is meant as two values, and as one it would exclude nothing
    if "~" in symbol:
        return f"({'not ' * (symbol == '!~')}glob({column}, {value if is_quoted else repr(value)}))"
    if _NUMBER.fullmatch(value):
        value = value.replace(",", ".")
    elif not is_quoted and value not in columns:
        value = repr(value)
    return f"{column} {'!=' if symbol == '!=' else '=='} {value}"


class _QueryEvaluator:
    """Evaluates the nodes of a parsed expression to row masks. An unsupported node raises `SyntaxError`."""

    def __init__(self, table: FeatureTable) -> None:
        self.table, self.read_column, self.factorize = table, cache(table.read_column), cache(self._factorize)

    def evaluate(self, node: ast.expr) -> np.ndarray:
        match node:
            case ast.BoolOp(op, operands):
                return reduce(operator.and_ if isinstance(op, ast.And) else operator.or_, map(self.evaluate, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.evaluate(operand)
            case ast.Compare(left, ops, rights):
                return reduce(operator.and_, map(self._compare_nodes, [left, *rights[:-1]], ops, rights, strict=True))
            case ast.Call(ast.Name("glob"), [ast.Name(name), ast.Constant(str(glob))]):
                return self._match_glob(self._resolve_column(name), glob)
        raise SyntaxError

    def _compare_nodes(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> np.ndarray:
        compare = COMPARISONS.get(type(op))
        match left, op, right:
            case ast.Name(name), ast.In() | ast.NotIn(), ast.List(items) | ast.Tuple(items) | ast.Set(items):
                values = (item.id if isinstance(item, ast.Name) else _parse_literal(item) for item in items)
                masks = (self._compare_column(name, operator.eq, value) for value in values)
                return reduce(operator.or_, masks, np.zeros(self.table.row_count, bool)) ^ isinstance(op, ast.NotIn)
            case ast.Name(name), _, _ if compare:
                return self._compare_column(name, compare, _parse_literal(right))
            case _, _, ast.Name(name) if compare:
                return self._compare_column(name, lambda cells, value: compare(value, cells), _parse_literal(left))
        raise SyntaxError

    def _compare_column(self, name: str, compare: Callable[[Any, Any], np.ndarray], value: str | float) -> np.ndarray:
        name = self._resolve_column(name)
        if not isinstance(value, str):
            return compare(self._read_numbers(name), value)
        (codes, texts), value = self.factorize(name), _normalize_value(name, value)
        # `label != 'Oak'` would otherwise keep exactly the rows that it is meant to exclude.
        is_absent = compare in (operator.eq, operator.ne) and value not in texts
        if is_absent and (suggestions := [text for text in texts if text.casefold() == value.casefold()]):
            raise Refused(f'--where: no row has the {name} "{value}" (did you mean "{suggestions[0]}"?).')
        return compare(texts, value)[codes]

    def _match_glob(self, name: str, glob: str) -> np.ndarray:
        """Match whole values, ignoring case. An image id also matches by its directories and by its file."""
        globs = [glob, f"{glob.rstrip('/')}/*", f"{glob}#*"] if name == "image" else [_normalize_value(name, glob)]
        regex, (codes, texts) = re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE), self.factorize(name)
        return np.array([bool(regex.match(text)) for text in texts], bool)[codes]

    def _resolve_column(self, name: str) -> str:
        if name not in self.table.columns and (name := name.lower()) not in self.table.columns:
            raise Refused(f"--where: {describe_unknown_name('column', name, self.table.columns)}.")
        return name

    def _factorize(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index into the column's distinct values, and those values as normalized text."""
        codes, distinct_values = pd.factorize(self.read_column(name), use_na_sentinel=False)
        return codes, np.array([_normalize_value(name, str(value)) for value in distinct_values], object)

    def _read_numbers(self, name: str) -> np.ndarray:
        numbers, unparsed = parse_numbers(self.read_column(name))
        for text in unparsed:
            if any(map(str.isdigit, text)):  # a unit, a date or a thousands separator
                advice = "To compare it as text, put the value in quotation marks."
                raise Refused(f'--where compares "{name}" with a number, but it holds "{text}". {advice}')
        return numbers


def _parse_literal(node: ast.expr) -> str | float:
    if isinstance(node, ast.Name):
        raise Refused(f"--where compares a column with a value. If {node.id} is one, write '{node.id}'.")
    if type(value := ast.literal_eval(node)) not in (str, int, float):
        raise SyntaxError
    return value if isinstance(value, str) else float(value)


def _normalize_value(column: str, text: str) -> str:
    """Return the spelling of `text` by which the values of `column` are compared."""
    key = text.lower().removeprefix(".")
    return VALUE_ALIASES[column].get(key, key) if column in VALUE_ALIASES else text
