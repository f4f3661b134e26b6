"""Waypost beside LangChain's `create_agent`, in one go: a table, and a chart in docs/benchmarks.svg.

python -m benchmarks.peers [cost] [unchanged] [long] [many] [startup] [tokens] [faults] [workers]
"""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.measures import child
from benchmarks.workload import SIDES

LENGTHS = {10: 101, 100: 11, 1000: 1}
"""Turns, and how many runs the median is taken over."""
fresh = multiprocessing.get_context("spawn")
forked = multiprocessing.get_context("forkserver")
forked.set_forkserver_preload(["benchmarks.measures", "alembic.command", "alembic.op", "sqlalchemy.dialects.sqlite"])
table = Table("Measure", "Waypost", "Baseline", "DeltaChannel", "Ratio", "Target", "Met", box=box.MARKDOWN)


def start(context: Any, name: str, *args: Any) -> Callable[[], Any]:
    results = context.SimpleQueue()
    process = context.Process(target=child, args=(results, name, *args))
    process.start()

    def join() -> Any:
        process.join()
        assert process.exitcode in (0, -9), f"{name} failed"
        return None if results.empty() else results.get()

    return join


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="waypost-bench-") as folder:
        yield Path(folder)


def measure(name: str, side: str, *args: Any) -> Any:
    with scratch() as folder:
        return start(fresh, name, side, folder, *args)()


def row(name: str, values: list[float], ratio: float | None = None, target: str = "", met: bool | None = None) -> None:
    cells = [f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}" for value in values]
    cells += [""] * (3 - len(cells))
    table.add_row(name, *cells, f"{ratio:,.2f}" if ratio else "", target, {None: "", True: "yes", False: "NO"}[met])
    print(name, *cells, file=sys.stderr)


def less(name: str, values: list[float], times: float | None) -> None:
    ratio = values[1] / values[0]
    row(name, values, ratio, f"≥ {times:g} times less" if times else "", ratio >= times if times else None)


def cost() -> None:
    found: dict[int, list[dict[str, float]]] = {}
    with scratch() as root:
        for turns in (10, 100):
            with scratch() as folder:
                found[turns] = start(fresh, "side_by_side", list(SIDES), folder, turns, LENGTHS[turns])()
        for side in SIDES:
            (folder := root / f"{side}1000").mkdir()
            found.setdefault(1000, []).append(start(fresh, "long_run", side, folder, 1000, LENGTHS[1000], True)())
        for turns, times in zip(LENGTHS, (1.4, 2, 6), strict=True):
            less(f"CPU per turn, {turns:,} turns (ms)", [each["cpu"] for each in found[turns]], times)
        for turns, times in ((100, 20), (1000, 400)):
            less(f"Disk, {turns:,} turns (MB)", [each["disk"] for each in found[turns]], times)
        resumed = [median(_resume_copy(side, root / f"{side}1000") for _ in range(3)) for side in SIDES]
    row("Resume 1,000 turns (ms)", resumed, resumed[0] / resumed[1], "≤ 2 times", resumed[0] <= 2 * resumed[1])
    chart(found)


def unchanged() -> None:
    """The baseline's graph as a `Workflow`."""
    for turns, repeats, cpu, disk in ((10, 101, 0.8, None), (100, 11, 1, 20), (400, 1, 1.5, 100)):
        with scratch() as folder:
            found = start(fresh, "side_by_side", ["workflow", "baseline"], folder, turns, repeats)()
        less(f"Unchanged `create_agent`: CPU per turn, {turns} turns (ms)", [each["cpu"] for each in found], cpu)
        if disk:
            less(f"Unchanged `create_agent`: disk, {turns} turns (MB)", [each["disk"] for each in found], disk)


def _resume_copy(side: str, folder: Path) -> float:
    shutil.rmtree(folder / "copy.db-files", ignore_errors=True)  # Or the copy would be taken for a restored backup.
    shutil.copyfile(folder / "0.db", folder / "copy.db")
    os.sync()  # Or the first commit would pay for writing the copy.
    return float(start(fresh, "resume", side, folder / "copy.db", 1000)())


def long() -> None:
    short, longer = (measure("long_run", "waypost", turns, 1, False) for turns in (1000, 10_000))
    for name, scale, most in (("cpu", 1, 1.3), ("disk", 10, 1.3), ("memory", 1, 1.5)):
        ratio = longer[name] / scale / short[name]
        what = {"cpu": "CPU per turn (ms)", "disk": "disk (MB)", "memory": "peak memory (MB)"}[name]
        row(f"10,000 turns against 1,000: {what}", [longer[name]], ratio, f"≤ {most} times", ratio <= most)


def many() -> None:
    found = [measure("many_runs", side, 1000) for side in SIDES]
    ratio = found[0]["rate"] / found[1]["rate"]
    row("1,000 runs at once (runs/s)", [each["rate"] for each in found], ratio, "≥ 1 times", ratio >= 1)
    row("… of which failed", [each["failed"] for each in found], None, "0", not found[0]["failed"])


def startup() -> None:
    def timed(*command: str) -> float:
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
        return (time.perf_counter() - began) * 1000

    waypost = str(Path(sys.executable).with_name("waypost"))
    commands = [(waypost, "--help"), (waypost, "inbox"), (sys.executable, "-c", "import langchain.agents")]
    commands.append((sys.executable, "-c", "from waypost import Agent, Runner, tool"))
    with scratch() as folder:
        rounds = [[timed(*command) for command in commands] for _ in range(32)][1:]
    helping, inbox, peer, importing = (median(times) for times in zip(*rounds, strict=True))
    less("`waypost --help`, against importing langchain.agents (ms)", [helping, peer], 4)
    less("`waypost inbox`, against the same (ms)", [inbox, peer], 1)
    less("Importing `Agent`, `Runner` and `tool`, against the same (ms)", [importing, peer], 1)


def tokens() -> None:
    less(
        "Prompt tokens over 1,000 turns (millions)",
        [measure("prompt_tokens", s, 1000) / 1e6 for s in ("waypost", "delta")],
        None,
    )


def _repeats(folder: Path) -> int:
    effects = (folder / "effects").read_text().split()
    return len(effects) - len(set(effects))


def faults() -> None:
    repeated: list[float] = []
    asked: list[float] = []
    doubled: list[float] = []
    for side in SIDES[:2]:
        rng, kills, counts = random.Random(9), 0, [0, 0, 0]
        while kills < 200:
            with scratch() as folder:
                if start(forked, "killed_run", side, folder, rng.random() * 0.13)() is None:
                    kills += 1
                    counts[1] += not start(forked, "killed_run", side, folder, None)()
                    counts[0] += _repeats(folder) if (folder / "effects").exists() else 0
        for _ in range(20):
            with scratch() as folder:
                request, barrier = start(forked, "gated_run", side, folder)(), forked.Barrier(2)
                for join in [start(forked, "approve_with_another", side, folder, request, barrier) for _ in range(2)]:
                    join()
                counts[2] += _repeats(folder)
        for found, count in zip((repeated, asked, doubled), counts, strict=True):
            found.append(count)
    row("Repeated effects in 200 random kills", repeated, None, "0", not repeated[0])
    row("… runs that stopped to ask a person (no `verify`)", asked)
    row("Repeated effects in 20 double approvals", doubled, None, "0", not doubled[0])


def workers() -> None:
    from waypost import Agent, Runner, Team, tool
    from waypost.testing import ScriptedModel, call

    worker = Agent(
        "worker",
        model=ScriptedModel([call("work"), "Done."], by_turn=True),
        tools=[tool(lambda: time.sleep(1), name="work", repeatable=True)],
    )

    def timed(count: int) -> float:
        tasks = [call("worker", task=str(n)) for n in range(count)]
        team = Team("lead", model=ScriptedModel([tasks, "Done."]), workers=[worker])
        began = time.perf_counter()
        runner.run(team, "Go.").result()
        return time.perf_counter() - began

    with scratch() as folder, Runner(db=folder / "team.db") as runner:
        _, one, eight = timed(1), timed(1), timed(8)
    row("Eight workers of 1 s, against one (s)", [eight], eight / one, "≤ 1.3 times", eight <= 1.3 * one)


def chart(found: dict[int, list[dict[str, float]]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "waypost"})
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    names = {"Waypost": "#1d6f5c", "create_agent": "#b5482f", "create_agent, DeltaChannel": "#7a7a7a"}
    for axes, (key, title) in zip(
        figure.subplots(1, 2),
        {"cpu": "CPU per turn (ms)", "disk": "Disk (MB, log scale)"}.items(),
        strict=True,
    ):
        for index, (name, colour) in enumerate(names.items()):
            axes.plot(list(found), [found[turns][index][key] for turns in found], "o-", color=colour, label=name)
        axes.set(
            title=title,
            xscale="log",
            xlabel="Turns in the run",
            **({"yscale": "log"} if key == "disk" else {"ylim": 0}),
        )
        axes.set_xticks(list(found), [f"{turns:,}" for turns in found])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/benchmarks.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    parts = {each.__name__: each for each in (cost, unchanged, long, many, startup, tokens, faults, workers)}
    for name in sys.argv[1:] or parts:
        parts[name]()
    Console(width=160).print(table)


if __name__ == "__main__":
    main()
