"""Scoring a model on tasks by the shop's final state, with another model as the customer."""

import asyncio
import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

import typer
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from waypost import Agent, AsyncRunner, InvalidInput, ModelFailed, Models, Run, ToolError, Usage, WaypostError
from waypost.cli.evaluate import check_target, conclude, progress
from waypost.evals import Check, Report, Trial
from waypost.evals.evaluation import check_counts
from waypost.evals.judging import Bill, ask_aside
from waypost.evals.scratch import in_parallel, scratch_runner
from waypost.models.choice import Model
from waypost.models.contract import Prompt
from waypost.plain import digest

from .agent import POLICY, support_agent
from .changes import CHANGES
from .shop import SAMPLE, Shop

Task = Mapping[str, Any]

TASKS = Path(__file__).with_name("tasks.json")
MAX_MESSAGES = 40
ENDINGS = ("###STOP###", "###TRANSFER###")
_ROLE = f"""You play a customer who is chatting with a shop's support desk.
Write only the customer's next message.
Follow your notes. Tell one thing at a time, when it is asked for, and invent no detail that the notes lack.
When nothing is left for the desk to do, and it has confirmed what it did, reply {ENDINGS[0]}
If it has handed you to a person, reply {ENDINGS[1]}

Your notes:
"""


async def score(
    tasks: Sequence[Task],
    model: Model,
    customer: Model,
    *,
    seed: str | Path = SAMPLE,
    policy: str | Path = POLICY,
    repeat: int = 1,
    parallel: int = 4,
    on_trial: Callable[[Trial], object] = lambda trial: None,
) -> Report:
    """Each trial gets a shop of its own, in which every change is approved."""
    check_counts(repeat, parallel)
    with tempfile.TemporaryDirectory(prefix="retail-") as folder:
        fresh, customers = Shop(Path(folder, "fresh.db"), seed), Models.of(customer)

        async def attempt(task: Task, number: int) -> Trial:
            shop = await asyncio.to_thread(fresh.copy, Path(folder, f"{uuid4().hex}.db"))
            agent = support_agent(shop, model, policy)
            runner.services.gateway.check(customers, needs_price=False)
            bill, began = Bill(), time.monotonic()
            runs, problem = await _converse(runner, agent.replace(name=shop.path.stem), customers, task, bill)
            seconds = time.monotonic() - began
            calls = [call for run in runs for call in await runner.tool_calls(run.id)]
            wrong = await asyncio.to_thread(_compare, shop, fresh, task)
            trial = Trial(
                case=str(task["id"]),
                repeat=number,
                digest=digest(task, size=8),
                checks=[Check(name="conversation", problem=problem), Check(name="shop", problem=wrong)],
                answers=[run.output for run in runs],
                calls=[{"tool": call.tool, "args": call.args, "state": call.state} for call in calls],
                usage=sum((run.usage for run in runs), Usage()),
                overhead=bill.usage,
                seconds=seconds,
            )
            on_trial(trial)
            return trial

        async with scratch_runner() as runner:
            jobs = (partial(attempt, task, number + 1) for task in tasks for number in range(repeat))
            return Report(trials=await in_parallel(jobs, parallel))


async def _converse(
    runner: AsyncRunner, agent: Agent, customer: Models, task: Task, bill: Bill
) -> tuple[list[Run], str | None]:
    """The agent's runs, and why the conversation broke off if it did."""
    notes = task["user_scenario"]["instructions"]
    brief = "\n".join(f"{name}: {text}" for name, text in notes.items() if text and name != "domain")
    heard: list[BaseMessage] = [SystemMessage(_ROLE + brief), HumanMessage("Hello, how can I help?")]
    runs: list[Run] = []
    for _ in range(MAX_MESSAGES):
        try:
            reply = await ask_aside(runner.services.gateway, customer, Prompt(list(heard), "customer"), bill)
        except ModelFailed as error:
            return runs, f"The customer's model failed. {error}"
        said = reply.message.text
        if any(ending in said for ending in ENDINGS):
            return runs, None if runs else "The customer left before saying anything."
        run = await runner.run(agent, said, thread=agent.name)
        while run.pending and run.pending[0].kind == "approval":
            run = await runner.approve(run.pending[0].id, by="scorer")
        runs.append(run)
        if run.status != "completed":
            return runs, f"The agent's run is {run.status}: {run.error or run.pending[0].reason}"
        heard += [AIMessage(said), HumanMessage(run.output)]
    return runs, f"It had not ended after {MAX_MESSAGES} messages of the customer's."


def _compare(shop: Shop, fresh: Shop, task: Task) -> str | None:
    """How the shop differs from one in which the task's own actions were done."""
    right, changes = fresh.copy(shop.path.with_suffix(".right")), {each.__name__: each for each in CHANGES}
    for action in task["evaluation_criteria"]["actions"]:
        if change := changes.get(action["name"]):
            # Some tasks list an attempt that the shop must refuse.
            with suppress(ToolError), right.books(write=True) as books:
                change(books, **action["arguments"])
    found, wanted = shop.contents(), right.contents()
    shop.path.unlink()
    right.path.unlink()
    wrong = []
    for key in (key for key in wanted if found[key] != wanted[key]):
        has, needs = json.loads(found[key]), json.loads(wanted[key])
        wrong.append(f"{key[1]} has the wrong {', '.join(name for name in needs if has[name] != needs[name])}.")
    return " ".join(wrong) or None


def load_tasks(path: Path, only: Sequence[str] = ()) -> list[Task]:
    try:
        tasks = {str(task["id"]): task for task in json.loads(path.read_bytes())}
        for task in tasks.values():
            dict(task["user_scenario"]["instructions"]), list(task["evaluation_criteria"]["actions"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} cannot be read ({error!r}). Give a file shaped like {TASKS}.") from None
    if unknown := [name for name in only if name not in tasks] or not tasks:
        raise InvalidInput(f"{path} has no task {unknown if only else 'at all'}. Check the file.")
    return [tasks[name] for name in dict.fromkeys(only or tasks)]


def main(
    model: Annotated[str, typer.Option(help="The agent's model.")],
    customer: Annotated[str, typer.Option(help="The model that plays the customer.")],
    data: Annotated[Path | None, typer.Option(help="A folder with tasks.json, db.json and policy.md.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Only the task with this id. Repeatable.")] = None,
    repeat: int = 1,
    parallel: int = 4,
    save: Annotated[Path | None, typer.Option(help="Write the report here, as JSON.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="Compare with this saved report.")] = None,
) -> None:
    """Score a model on the retail tasks."""
    files: dict[str, Any] = {"seed": data / "db.json", "policy": data / "policy.md"} if data else {}
    try:
        tasks = load_tasks(data / "tasks.json" if data else TASKS, task or ())
        earlier = Report.load(baseline) if baseline else None
        if save:
            check_target(save)
        with progress(len(tasks) * repeat) as on_trial:
            work = score(tasks, model, customer, repeat=repeat, parallel=parallel, on_trial=on_trial, **files)
            report = asyncio.run(work)
        raise typer.Exit(conclude(report, earlier, save, baseline))
    except WaypostError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
