"""Rendering the HTML templates. Users' text is escaped, and since reports are shared, local paths are redacted."""

import re
from collections.abc import Callable
from functools import cache
from typing import IO

import jinja2
from markupsafe import Markup

from ..evaluation import display_names
from ..formatting import format_count
from ..io.outputs import Output
from ..io.storage import PathLike

MAX_LISTED = 200  # entries in one list of a report


@cache
def load_template(name: str) -> jinja2.Template:
    """Return the file `name` of `templates/`. Rendering it raises an error for any undefined variable or attribute."""
    loader, undefined = jinja2.PackageLoader(__package__, "templates"), jinja2.StrictUndefined
    environment = jinja2.Environment(
        loader=loader, undefined=undefined, autoescape=True, trim_blocks=True, finalize=_replace_surrogates
    )
    environment.filters["percent"] = lambda value, digits=1: "–" if value is None else f"{100 * value:.{digits}f}"
    filters: list[Callable[..., object]] = [
        format_count,
        mark_breaks,
        redact_id,
        strip_directories,
        display_names.describe_choices,
        display_names.describe_classifier,
        display_names.describe_protocol,
        display_names.describe_spec,
        display_names.describe_specimen,
    ]
    environment.filters |= {function.__name__: function for function in filters}
    environment.globals["MAX_LISTED"] = MAX_LISTED
    return environment.get_template(name)


def prepare_report_output(path: PathLike, title: str, description: str, name: str | None = None) -> Output:
    """Return the output at `path`, which may replace only a page with this `title`, and this `name` if it is given."""

    def is_report(file: IO[bytes], extension: str) -> bool:
        match = re.search(rb'href="data:,">\s<title>([^<]*): %b</title>' % title.encode(), file.read(4096))
        return bool(match and name in (None, match[1].decode()))

    return Output.from_path(path, description, [".html", ".htm"], is_report)


def mark_breaks(name: object) -> Markup:
    """Return `name` as HTML that may wrap between its words, where a browser would otherwise see one long word."""
    return Markup("<wbr>").join(re.split(r"(?<=[/_:,+])(?=.)|(?<=.)(?=#)", str(_replace_surrogates(str(name)))))


def _replace_surrogates(value: object) -> object:
    """Make a string `value` encodable as UTF-8, which a directory's name need not be."""
    is_plain_text = type(value) is str  # a subclass may be markup that is escaped already
    return str(value).encode(errors="replace").decode() if is_plain_text else value


def strip_directories(message: str) -> str:
    """Reduce each path in `message` to its file name."""
    return re.sub(r"(?<![\w.])(?:[A-Za-z]:|\w+:/)?(?:[/\\][^\s/\\'\"]+)+[/\\]", "", message)


def redact_id(image_id: str) -> str:
    """Return only the file name if `image_id` lies outside its collection's directory, as a manifest allows."""
    return f"…/{image_id.rpartition('/')[2]}" if re.match(r"\.\./|/|\w+:/", image_id) else image_id
