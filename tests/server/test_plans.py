"""The pages that people keep open do the same work however many runs are stored."""

from benchmarks.server_load import LISTINGS, seed
from tests.server.support import serving
from waypost.storage import sqlite


async def test_listings_take_no_more_steps_with_ten_times_the_runs(tmp_path, monkeypatch):
    steps = 0
    connect = sqlite.SQLite._connect

    def count():
        nonlocal steps
        steps += 1

    def counting(self):
        connection = connect(self)
        connection.set_progress_handler(count, 10)
        return connection

    monkeypatch.setattr(sqlite.SQLite, "_connect", counting)
    found = []
    for size in (1500, 15_000):
        async with serving(str(tmp_path / f"{size}.db"), sweep=3600) as server:
            await server.runner.services.store.db.write(lambda tx, size=size: seed(tx, size))
            cookie, _ = await server.console("admin")
            found.append({})
            for name, path in LISTINGS.items():
                for _ in range(2):  # The first time records the read, and totals the days that are over.
                    steps = 0
                    (await server.http.get(path, headers=server.headers("admin") | cookie)).raise_for_status()
                found[-1][name] = steps
    small, large = found
    assert {name: (small[name], large[name]) for name in small if large[name] > 1.5 * small[name] + 20} == {}
