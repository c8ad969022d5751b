"""Text from environments, models and settings, made safe to show, and numbers as text."""

import json
import re
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

LONGEST_TEXT = 20_000

# Control codes other than tab and newline, marks that reorder a line, and what UTF-8 cannot encode.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey and a page would hide."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text, since a prompt starts with the task and ends with the question."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def shown(value: Any) -> Any:
    """JSON with each of its texts printable, and no longer than LONGEST_TEXT."""
    if isinstance(value, str):
        return printable(shortened(value, LONGEST_TEXT))
    if isinstance(value, dict):
        return {shown(key): shown(each) for key, each in value.items()}
    return [shown(each) for each in value] if isinstance(value, list | tuple) else value


def as_script(value: Any) -> str:
    """JSON that no text in it can end a <script> element with."""
    return htmlsafe_json_dumps(value, separators=(",", ":"), ensure_ascii=False)


def as_text(value: Any, indent: int | None = None) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    )


def figure(number: float) -> str:
    """A number with about three digits, or all of its whole ones."""
    size = abs(number)
    form = ",.0f" if size >= 99.95 or not size else ".3f" if 0.01 <= size < 1 else "#.3g"
    return f"{number:{form}}".replace("-", "−")


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'s' * (number != 1)}"
