"""Format names, counts and lists for messages."""

import re
from collections.abc import Iterable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Return `text` as one line for a terminal, with line breaks, control codes and direction overrides escaped."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` with `noun` in the singular or the plural. A phrase such as "row was" needs its `plural`."""
    return f"{count} {noun if count == 1 else plural or noun + ('es' if noun.endswith('s') else 's')}"


def format_list(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, and count the remainder."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")
