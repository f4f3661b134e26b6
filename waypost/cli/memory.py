"""`waypost memory`: what is remembered of each user."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from waypost.cli.common import Json, Setup, Yes, confirm, with_runner
from waypost.cli.lazy import output, text, values
from waypost.cli.upkeep import Age

if TYPE_CHECKING:
    from waypost.memory.long_term import Memory, MemoryItem

T = TypeVar("T")
User = Annotated[str, typer.Argument(metavar="USER", help="Whose memories.")]
UserOrAll = Annotated[str | None, typer.Argument(metavar="[USER]", help="Whose memories. By default, everyone's.")]
Kind = Annotated[str | None, typer.Option(help="Only facts (fact) or turns of conversations (episode).")]
Thread = Annotated[str | None, typer.Option(help="The conversation that it came from.")]
Topic = Annotated[str | None, typer.Option(help="Its subject.")]


def add(
    setup: Setup,
    user: User,
    said: Annotated[str, typer.Argument(metavar="TEXT", help="What to remember.")],
    kind: Annotated[str, typer.Option(help="fact or episode.")] = "fact",
    key: Annotated[str | None, typer.Option(help="A fact replaces the older one with its key.")] = None,
    pinned: Annotated[bool, typer.Option("--pinned", help="Put it in every prompt.")] = False,
    thread: Thread = None,
    topic: Topic = None,
    at: Annotated[str | None, typer.Option(metavar="DATE", help="When it was said, in ISO form.")] = None,
    as_json: Json = False,
) -> None:
    """Remember something, and print its id."""
    item = _with_embedder(
        setup,
        lambda m: m.add(user, said, kind=kind, key=key, pinned=pinned, thread=thread, topic=topic, at=at),
        create=True,
    )
    return output.write_json(item) if as_json else output.write(item.id)


def search(
    setup: Setup,
    user: User,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="What to look for.")],
    k: Annotated[int, typer.Option("-k", "--limit", help="At most so many.")] = 5,
    kind: Kind = None,
    thread: Thread = None,
    topic: Topic = None,
    entity: Annotated[str | None, typer.Option(help="Someone or something that it names.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="Not before this, in ISO form.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Before this, in ISO form.")] = None,
    as_json: Json = False,
) -> None:
    """Find a user's memories, best first."""

    def find(memory: "Memory") -> "Awaitable[list[MemoryItem]]":
        return memory.search(
            user, query, k, kind=kind, thread=thread, topic=topic, entity=entity, since=since, until=until
        )

    _write(_with_embedder(setup, find), as_json)


def list_(setup: Setup, user: User, kind: Kind = None, thread: Thread = None, as_json: Json = False) -> None:
    """List a user's current memories, oldest first."""
    _write(setup.listing(lambda runner: runner.memory.list(user, kind=kind, thread=thread)), as_json)


def history(
    setup: Setup,
    user: User,
    id: Annotated[str | None, typer.Argument(help="A memory's id. By default, all replaced ones.")] = None,
    key: Annotated[str | None, typer.Option(help="The memory with this key.")] = None,
    as_json: Json = False,
) -> None:
    """List what a memory said before."""
    _write(setup.listing(lambda runner: runner.memory.history(user, id, key=key)), as_json)


def export(setup: Setup, user: User, as_json: Json = True) -> None:
    """Print all of a user's memories, with their history, as JSON."""
    output.write_json(setup.on_database(lambda runner: runner.memory.export(user)))


def delete(setup: Setup, user: User, id: Annotated[str, typer.Argument(metavar="ID", help="The memory's id.")]) -> None:
    """Delete one memory, with its history."""
    _with_embedder(setup, lambda memory: memory.delete(user, id))
    output.write(f"Deleted memory {text.word(id)}.")


def forget(setup: Setup, user: User, yes: Yes = False) -> None:
    """Erase all of a user's memories."""
    confirm(f"Erase all memories of {text.word(user)}, for good?", yes)
    count = setup.on_database(lambda r: r.memory.forget(user))
    output.write(f"Erased {text.count(count, 'memory', 'memories')} of {text.word(user)}.")


def prune(setup: Setup, older_than: Age, user: UserOrAll = None) -> None:
    """Delete old, unused memories: one user's, or everyone's."""
    seconds = values.age(older_than)
    count = _with_embedder(setup, lambda memory: memory.prune(older_than=seconds, user=user))
    output.write(f"Deleted {text.count(count, 'memory', 'memories')}.")


def rebuild(setup: Setup, user: UserOrAll = None) -> None:
    """Embed memories afresh: one user's, or everyone's."""
    count = _with_embedder(setup, lambda memory: memory.rebuild(user))
    output.write(f"Embedded {text.count(count, 'memory', 'memories')}.")


def _with_embedder(setup: Setup, work: "Callable[[Memory], Awaitable[T]]", create: bool = False) -> T:
    """Work that touches vectors uses the embedder of the user's code, if there is code."""
    runner = setup.runner(need_code=bool(setup.named_app), create=create)
    return with_runner(runner, lambda runner: work(runner.memory))


def _write(items: "Sequence[MemoryItem]", as_json: bool) -> None:
    def row(item: "MemoryItem") -> tuple[str, ...]:
        kind = "replaced" if item.replaced_by else "pinned" if item.pinned else item.kind
        return item.id, kind, text.when(item.updated_at), item.text

    if as_json:
        return output.write_json(items)
    return output.write_table(("ID", "KIND", "UPDATED", "TEXT"), map(row, items), "There are no such memories.")
