"""What a reader makes of a file."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Section:
    """A page of a PDF as plain text, or else a sheet or a whole document as Markdown."""

    text: str
    page: int | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Content:
    """`problem` is a message about what could not be read, be that a part of the file or all of it.

    `is_temporary` says that the cause may lie with a busy host, and not with the file.
    """

    sections: list[Section] = field(default_factory=list)
    problem: str | None = None
    is_temporary: bool = False
