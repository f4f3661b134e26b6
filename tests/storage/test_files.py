"""SQLite's file: what is refused, and that nothing is lost or left behind."""

import asyncio
import resource
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.promises.world import World, finish, spawn
from waypost import Agent, Incompatible, InvalidInput, Limits, Runner, StorageError, tool
from waypost.storage.database import open_database
from waypost.testing import ScriptedModel, call

pytestmark = pytest.mark.sqlite_only


def run_sql(path, sql):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(sql)


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda db: Path(db).write_text("not a database, " * 99), StorageError, "backup"),
        (lambda db: run_sql(db, "CREATE TABLE runs (km)"), InvalidInput, "another program"),
        (
            lambda db: (
                Runner(db=db).close(),
                run_sql(db, "UPDATE waypost_version SET version_num = '9999'"),
            ),
            Incompatible,
            "newer Waypost",
        ),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_as_it_was(db, spoil, error, words):
    spoil(db)
    before = Path(db).read_bytes()
    with pytest.raises(error, match=words):
        Runner(db=db)
    assert Path(db).read_bytes() == before


def fill_the_disk(db, folder):
    world = World(folder)

    def mail(to: str):
        world.log(f"mail {to}")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with Runner(db=db) as runner, pytest.raises(StorageError, match="space"):
        runner.run(world.agent(call("mail", to="x"), "done", tools=[mail]), "Go.")


def test_a_disk_that_fills_after_a_write_loses_nothing_and_repeats_nothing(db, tmp_path):
    world = World(tmp_path)
    assert finish(spawn(fill_the_disk, db, tmp_path)) == 0
    with Runner(world.agent(call("mail", to="x"), "done"), db=db) as runner:
        [run] = runner.recover()
    assert (run.pending[0].kind, world.lines()) == ("unknown_outcome", ["think clerk 1", "mail x"])


def open_and_close(db):
    Runner(db=db).close()


def test_processes_that_start_at_once_migrate_once(db):
    assert [finish(child) for child in [spawn(open_and_close, db) for _ in range(3)]] == [0] * 3


async def test_a_refused_write_undoes_none_that_share_its_commit(db):
    def write(day):
        def work(tx):
            tx.run("INSERT INTO spending (user_id, day, cost) VALUES ('', :day, 1)", day=str(day))
            if day % 2:
                raise InvalidInput("odd")

        return work

    with closing(open_database(db)) as database:
        ends = await asyncio.gather(*(database.write(write(day)) for day in range(50)), return_exceptions=True)
        kept = await database.read(lambda tx: [int(row["day"]) for row in tx.all("SELECT day FROM spending")])
    assert sorted(kept) == list(range(0, 50, 2)) == [day for day, end in enumerate(ends) if end is None]


async def test_the_log_stays_short_and_is_copied_only_while_nobody_can_write(db, monkeypatch):
    connect, could_write = sqlite3.connect, []

    def try_to_write(sql):
        if "wal_checkpoint" in sql:
            with closing(connect(db, timeout=0)) as other, suppress(sqlite3.OperationalError):
                could_write.append(False)
                other.execute("BEGIN IMMEDIATE")
                could_write[-1] = True

    def watched(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite3, "connect", watched)
    with closing(open_database(db)) as database:
        await database.write(lambda tx: tx.run("CREATE TABLE bulk (data BLOB)"))
        for _ in range(20):
            copies, size = len(could_write), Path(db).stat().st_size
            await database.write(lambda tx: tx.run("INSERT INTO bulk VALUES (zeroblob(1500000))"))
            assert Path(db).stat().st_size == size or len(could_write) > copies
        assert Path(f"{db}-wal").stat().st_size < 6_000_000 and Path(db).stat().st_size > 24_000_000
    assert could_write == [False] * 6


def test_the_disk_grows_linearly_with_a_runs_length(tmp_path):
    def size(turns):
        path = tmp_path / f"{turns}.db"
        model = ScriptedModel([*(call("put", n=n) for n in range(turns)), "done"])
        agent = Agent(
            "a",
            model=model,
            tools=[tool(lambda n: f"{n} " * 300, name="put")],
            limits=Limits(turns=999, tokens=10**9),
        )
        with Runner(db=path) as runner:
            assert runner.run(agent, "Go.").output == "done"
        return path.stat().st_size

    # The first turns fill pages that an empty database has already.
    short, longer, longest = size(30), size(90), size(210)
    assert (longest - longer) / 120 < 1.5 * (longer - short) / 60
