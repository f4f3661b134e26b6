"""`waypost eval` and `waypost case`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from waypost.cli.common import Json, RunId, Setup, set_up_logging
from waypost.cli.lazy import output, text
from waypost.errors import InvalidInput

if TYPE_CHECKING:
    from waypost.evals import Case, Report, Trial


def evaluate(
    setup: Setup,
    cases: Annotated[list[Path], typer.Argument(help="Files of cases (.yaml, .jsonl), or folders of them.")],
    repeat: Annotated[int, typer.Option(metavar="K", help="Run each case K times, for pass^K.")] = 1,
    parallel: Annotated[int, typer.Option(metavar="N", help="Run N trials at once.")] = 4,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME|TAG", help="Only the cases with this name or tag.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the agent's versions. Default: the live one.")
    ] = None,
    judge: Annotated[str | None, typer.Option(metavar="MODEL", help="The model for `judge` checks.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here, as JSON.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A saved report. Exit with 1 only on a regression.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="SHARE", help="How far a case's pass rate may fall, such as 0.2.")
    ] = 0.0,
    real: Annotated[list[str] | None, typer.Option(metavar="TOOL", help="Really run this write tool.")] = None,
    real_writes: Annotated[bool, typer.Option("--real-writes", help="Really run all write tools.")] = False,
    allow_nodes: Annotated[
        bool, typer.Option("--allow-nodes", help="Run a graph's own nodes, with any effects they have.")
    ] = False,
    langsmith: Annotated[
        str | None, typer.Option(metavar="DATASET", help="Send the results, masked, as an experiment.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run cases in a scratch database and score them. Exits with 1 if one fails.

    Your own database is not touched, so --db has no effect.
    """
    import asyncio

    from waypost import evals
    from waypost.evals.comparison import check_tolerance
    from waypost.evals.experiments import check_key
    from waypost.settings import load_settings

    # All that can be wrong is found before any model is paid.
    chosen = _select(evals.load_cases(cases), only or [])
    earlier = evals.Report.load(baseline) if baseline else None
    check_tolerance(tolerance)
    if earlier and not earlier.by_case.keys() & {each.name for each in chosen}:
        raise InvalidInput(f"{baseline} has none of these cases. Give the report of the same cases.")
    if save:
        check_target(save)
    code = setup.code()
    if langsmith:
        check_key()
    settings = load_settings()
    set_up_logging(settings)
    with progress(len(chosen) * repeat) as on_trial, redirect_stdout(sys.stderr):
        work = evals.aevaluate(
            code.workflows,
            chosen,
            repeat=repeat,
            parallel=parallel,
            version=version,
            scorers=code.scorers,
            judge=judge,
            real_writes=real_writes or real or False,
            allow_nodes=allow_nodes,
            on_trial=on_trial,
            settings=settings,
            deps=code.deps,
            embeddings=code.embeddings,
            reranker=code.reranker,
        )
        report = asyncio.run(work)
    status = conclude(report, earlier, save, baseline, tolerance=tolerance, as_json=as_json)
    if langsmith:
        output.note(f"In LangSmith: {evals.upload(report, chosen, langsmith)}")
    raise typer.Exit(status)


def case(
    setup: Setup,
    run_id: RunId,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add it to this .yaml or .jsonl file. Default: print it."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="The case's name.")] = None,
    answer: Annotated[Literal["none", "exact", "judge"], typer.Option(help="How the case checks the answer.")] = "none",
) -> None:
    """Turn a run into a case for `waypost eval`, with its decisions and its tools' results."""
    from waypost.evals import append_case, case_from_run
    from waypost.evals.files import as_yaml

    made = setup.on_database(lambda runner: case_from_run(runner, run_id, name=name, answer=answer))
    if to is None:
        output.write(as_yaml(made), end="")
        return
    append_case(to, made)
    output.note(f"Added {made.name!r} to {to}. It holds the run's data as stored: read it before you commit it.")


@contextmanager
def progress(total: int) -> "Iterator[Callable[[Trial], None]]":
    """A bar on a terminal, and elsewhere a line for each trial. Both go to standard error."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    screen, ended = output.stderr(), []
    columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn())
    bar = Progress(*columns, console=screen, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def on_trial(trial: "Trial") -> None:
        ended.append(trial.passed)
        bar.update(task, advance=1, description=f"{ended.count(False)} failed")
        if not screen.is_terminal:
            output.note(f"[{len(ended)}/{total}] {'pass' if trial.passed else 'FAIL'} {text.line(trial.case)}")

    with bar if screen.is_terminal else nullcontext():
        yield on_trial


def conclude(
    report: "Report",
    baseline: "Report | None",
    save: Path | None,
    baseline_path: Path | None = None,
    *,
    tolerance: float = 0.0,
    as_json: bool = False,
) -> int:
    """Show and save a report, and return the exit code."""
    from waypost.plain import plain

    is_baseline = bool(save and baseline_path and save.resolve() == baseline_path.resolve())
    try:
        comparison = baseline and report.compare(baseline, tolerance=tolerance)
    except InvalidInput:
        conclude(report, None, None if is_baseline else save, as_json=as_json)
        raise
    is_ok = (comparison or report).ok
    if as_json:
        compared = comparison and plain(comparison) | {"regressions": comparison.regressions}
        output.write_json(report.model_dump(mode="json") | {"comparison": compared, "ok": is_ok})
    else:
        output.write(text.prose(f"{report}\n\n{comparison}" if comparison else str(report)))
    if save and is_baseline and not is_ok:
        output.note(f"{save} is left as it was, or the regression would pass next time.")
    elif save:
        report.save(save)
    return 0 if is_ok else 1


def _select(cases: "list[Case]", only: list[str]) -> "list[Case]":
    if unknown := [word for word in only if not any(word in (each.name, *each.tags) for each in cases)]:
        raise InvalidInput(f"No case has the name or tag {unknown[0]!r}. Check --only.")
    return [each for each in cases if not only or {each.name, *each.tags} & set(only)]


def check_target(path: Path) -> None:
    """A report may replace only another report."""
    from waypost.evals import Report

    folder = next(each for each in path.absolute().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidInput(f"Cannot write in {folder}. Give --save another path.")
    try:
        if path.exists() and path.stat().st_size:
            Report.load(path)
    except InvalidInput:
        raise InvalidInput(f"{path} exists and is not a report. Give --save another path.") from None
