"""Makes the database that a release is remembered by: python -m tests.frozen.freeze

Run it once for each release, and never change the files of earlier ones.
"""

import gzip
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.frozen import lasting
from tests.promises.world import World, die, finish, spawn
from waypost import Runner
from waypost.storage import crashpoints


def crash(db, folder, name, point):
    world = World(folder)
    crashpoints.listener = lambda reached: reached == point and die()
    with Runner(db=db, lease=0.1) as runner:
        world.operate(runner, runner.run(world.clerk(name), "Go.", user="ann", key=name))


def main():
    with tempfile.TemporaryDirectory() as folder:
        world, db = World(folder), Path(folder, "waypost.db")
        with Runner(db=db) as runner:
            world.operate(runner, runner.run(world.clerk("completed"), "请退款。", user="ann", thread="t"))
            for waiting in (world.clerk("waiting"), world.team(), world.workflow()):
                runner.run(waiting, "Go.", user="ann", context={"shop": "北京"})
            for city in ("Oslo", "Rome"):
                runner.memory.add("ann", f"Lives in {city}", key="home")
            runner.memory.add("ann", "我对花生过敏", pinned=True)
        with Runner(*lasting.workflows(world), db=db) as runner:
            lasting.begin(runner)
        for name, point in (("unknown", "after:mail"), ("verified", "after:charge")):
            finish(spawn(crash, db, folder, name, point))
        Runner(db=db).close()
        frozen = Path(__file__).with_name(f"{version('waypost')}.db.gz")
        frozen.write_bytes(gzip.compress(db.read_bytes(), mtime=0))
        frozen.with_name(f"{version('waypost')}.log").write_text(world.path.read_text())


if __name__ == "__main__":
    main()
