"""Text that stays text in HTML and SVG."""

import unicodedata
from html import escape

_JOINERS = "\u200c\u200d"


def _is_hidden(character: str) -> bool:
    """XML cannot hold most controls, and a mark that draws nothing can hide text or make an amount read backwards."""
    is_control = unicodedata.category(character) in ("Cc", "Cf", "Cs") or character in "\ufffe\uffff"
    return is_control and character not in f"\t\n\r{_JOINERS}"


def escaped(text: str) -> str:
    return escape("".join(ascii(each)[1:-1] if _is_hidden(each) else each for each in text))
