"""How values read on a page."""

import json
import re
import unicodedata
from datetime import datetime
from typing import Any

from markupsafe import Markup

_UNUSUAL = re.compile(r"[^\n\t -~\u3000-\u3029\u4e00-\u9fa5]")
_UNSEEN_CATEGORIES = {"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp", "Zs"}
# Fillers, joiners and variation selectors: letters and marks by category, and blank to the eye.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def _is_unseen(character: str) -> bool:
    return unicodedata.category(character) in _UNSEEN_CATEGORIES or bool(_BLANK.match(character))


def has_unseen(text: str) -> bool:
    return any(_is_unseen(found[0]) for found in _UNUSUAL.finditer(text))


def exact(value: Any) -> Markup:
    """A value to decide on. A character that is invisible, or that reorders others, shows as its code."""

    def mark(found: re.Match[str]) -> str:
        return f'<mark class="unseen">U+{ord(found[0]):04X}</mark>' if _is_unseen(found[0]) else found[0]

    return Markup(_UNUSUAL.sub(mark, str(Markup.escape(readable(value)))))


def readable(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def as_json(value: Any) -> str:
    """With unseen characters as escapes, which a form field keeps and an eye can find."""
    line = json.dumps(value, ensure_ascii=False)
    text = line if len(line) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)
    return _UNUSUAL.sub(lambda found: json.dumps(found[0])[1:-1] if _is_unseen(found[0]) else found[0], text)


def dollars(amount: float) -> str:
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def duration(seconds: float) -> str:
    for unit, size, least in (("d", 86400, 172800), ("h", 3600, 5400), ("min", 60, 90), ("s", 1, 1)):
        if seconds >= least:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def when(moment: datetime) -> Markup:
    """In UTC, until the page's script puts it in the reader's own time."""
    return Markup('<time datetime="{}">{}</time>').format(
        moment.isoformat(timespec="seconds"), f"{moment:%Y-%m-%d %H:%M} UTC"
    )
