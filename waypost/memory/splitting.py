"""Splits text and Markdown into passages: at headings, then at paragraphs, then at sentences."""

import re
import unicodedata
from collections.abc import Iterator

from langchain_text_splitters.character import RecursiveCharacterTextSplitter
from markdown_it import MarkdownIt

# In UTF-8 bytes, which track a model's tokens in Chinese as well as in English.
PASSAGE_BYTES = 1000

_FRONT_MATTER = re.compile(r"\A---\n((?:[\w-]+:.*\n)(?:.+\n)*?)---(?:\n|\Z)")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u00ad\x1a")) | {0xA0: " "}
# A real parser, since a line that starts with # inside a code block is no heading.
_markdown = MarkdownIt("commonmark").disable("inline")
_splitter = RecursiveCharacterTextSplitter(
    separators=["\n\n", "\n", r"[.!?] |[。！？]", r"[;,] |[；，]", " ", ""],
    is_separator_regex=True,
    keep_separator="end",
    chunk_size=PASSAGE_BYTES,
    chunk_overlap=0,
    length_function=lambda text: len(text.encode()),
)


def split(text: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each passage, after the headings that it stands under."""
    lines = unicodedata.normalize("NFC", _COLOURS.sub("", text)).translate(_INVISIBLE).splitlines()
    # Its closing dashes would turn front matter into a heading.
    text = _FRONT_MATTER.sub(r"\1\n", "\n".join(line.rstrip() for line in lines).lstrip("\n"))
    lines = text.split("\n")
    tokens = _markdown.parse(text)
    path: dict[int, str] = {}
    start = 0
    for position, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            level = int(token.tag[1])
            yield from _section(path, lines[start : token.map[0]], is_leaf=level <= max(path, default=0))
            path = {depth: title for depth, title in path.items() if depth < level}
            path[level] = " ".join(tokens[position + 1].content.split())
            start = token.map[1]
    yield from _section(path, lines[start:], is_leaf=True)


def _section(path: dict[int, str], lines: list[str], is_leaf: bool) -> Iterator[tuple[tuple[str, ...], str]]:
    titles = [title for title in path.values() if title]
    headings = tuple(title[:200] for title in titles)
    body = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
    # Dashes under a paragraph of plain text make it a heading, and none of its words may be lost for that.
    if titles and (len(titles[-1]) > 200 or (is_leaf and not body)):
        body = f"{titles[-1]}\n\n{body}"
    yield from ((headings, part) for part in _splitter.split_text(body))
