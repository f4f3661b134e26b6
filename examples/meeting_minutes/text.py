"""Text as it is compared and shown."""

import re
import unicodedata

HAN = "\u3400-\u9fff"
# Terminal escapes, and the marks that hide or reorder text.
_UNSEEN = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]|"
    "[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ud800-\udfff\ufeff]"
)
_WORD = re.compile(rf"[{HAN}]|[^\W_{HAN}]+")


def one_line(text: str) -> str:
    """Text with single spaces, and nothing that a terminal or a mail header would act on."""
    return " ".join(unicodedata.normalize("NFC", _UNSEEN.sub("", text)).split())


def words(text: str) -> str:
    """The words alone, each between spaces, so that `in` matches whole words. A hanzi counts as a word."""
    return " ".join(["", *_WORD.findall(unicodedata.normalize("NFKC", text).casefold()), ""])


def says(text: str, phrase: str) -> bool:
    """Whether the phrase is in the text, case and punctuation aside."""
    wanted = words(phrase)
    return bool(wanted.strip()) and wanted in words(text)


def is_chinese(text: str) -> bool:
    return len(re.findall(f"[{HAN}]", text)) > len(re.findall("[A-Za-z]+", text))
