"""`evaluate`: check that the cases fit the code, then play them all."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from waypost.errors import InvalidInput
from waypost.evals.cases import Case
from waypost.evals.checks import Scorer
from waypost.evals.files import Source, load_cases
from waypost.evals.playing import Play, Stage, user_of
from waypost.evals.reports import Report, Trial
from waypost.evals.scratch import in_parallel, scratch_runner
from waypost.graphs.agent import Agent
from waypost.graphs.definition import Definition
from waypost.models.choice import Model, Models
from waypost.nodes.builtins import ANSWER, BUILTINS
from waypost.runs import starting
from waypost.runs.blocking import block
from waypost.runs.forks import refuse_own_nodes
from waypost.settings import Settings
from waypost.spelling import check_options, suggestion
from waypost.tools import named_options

MAX_REPEAT, MAX_PARALLEL = 1000, 256
_MORE_PARAMETERS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class Options(TypedDict, total=False):
    """The keywords of `evaluate`.

    repeat: how often each case runs; once by default.
    parallel: how many trials run at once; 4 by default.
    version: one of the agent's versions. By default the live one, never a canary.
    scorers: the functions that cases name, each from an `Outcome` to True, False or what is wrong.
    judge: the model for cases that have `judge`.
    real_writes: True, or the names of the write tools that really run.
    allow_nodes: run a graph that has nodes of your own, with whatever effects they have.
    on_trial: called with each `Trial` as it ends.
    settings, deps, embeddings, reranker: as for a runner. Its database, Redis and Chroma server are not used.
    """

    repeat: int
    parallel: int
    version: str | None
    scorers: Mapping[str, Scorer] | None
    judge: "Model | None"
    real_writes: bool | Collection[str]
    allow_nodes: bool
    on_trial: Callable[[Trial], object] | None
    settings: Settings | None
    deps: Any
    embeddings: Any
    reranker: Any


def evaluate(
    workflows: Definition | Sequence[Definition], cases: Source | Iterable[Source], **options: Unpack[Options]
) -> Report:
    """Run cases in a scratch database, and score them. This blocks, and works in a notebook."""
    return block(aevaluate(workflows, cases, **options))


async def aevaluate(
    workflows: Definition | Sequence[Definition], cases: Source | Iterable[Source], **options: Unpack[Options]
) -> Report:
    """`evaluate`, to await. A mistake in any case is raised before a model is called."""
    check_options("An eval", options, Options.__annotations__)
    repeat, parallel = options.get("repeat", 1), options.get("parallel", 4)
    check_counts(repeat, parallel)
    scorers, judge, real = (
        options.get("scorers") or {},
        options.get("judge"),
        options.get("real_writes", False),
    )
    if not (isinstance(scorers, Mapping) and all(map(callable, scorers.values()))):
        raise InvalidInput('`scorers` must be a dict of functions by name, such as {"is_polite": is_polite}.')
    loaded = load_cases(cases)
    listed = workflows if isinstance(workflows, Sequence) else [workflows]
    parts: dict[str, Any] = {name: options.get(name) for name in ("settings", "deps", "embeddings", "reranker")}
    async with scratch_runner(*listed, **parts) as runner:
        real = real if isinstance(real, bool) else {real} if isinstance(real, str) else set(real)
        stage = Stage(runner, scorers, None if judge is None else Models.of(judge), real)
        runner.services.intercept = stage.intercept
        runner.services.store.listeners.append(stage.on_events)
        chosen = {case.name: _workflow_of(case, runner.workflows) for case in loaded}
        versions = _versions(set(chosen.values()), options.get("version"))
        for definition in versions:
            refuse_own_nodes(definition, "an eval", options.get("allow_nodes", False))
        _check_names("real_writes", () if isinstance(real, bool) else real, list(versions))
        ran = {}
        for case in loaded:
            definition = chosen[case.name]
            ran[definition.name] = await asyncio.to_thread(_check_case, stage, case, definition, versions[definition])

        async def play(case: Case, number: int) -> Trial:
            definition = chosen[case.name]
            trial = await Play(stage, case, definition, versions[definition]).trial(number)
            if on_trial := options.get("on_trial"):
                on_trial(trial)
            return trial

        jobs = (partial(play, case, number) for case in loaded for number in range(1, repeat + 1))
        return Report(versions=ran, trials=await in_parallel(jobs, parallel))


def check_counts(repeat: int, parallel: int) -> None:
    for name, count, most in (("repeat", repeat, MAX_REPEAT), ("parallel", parallel, MAX_PARALLEL)):
        if type(count) is not int or not 1 <= count <= most:
            raise InvalidInput(f"{name} is {count!r}. Give a whole number from 1 to {most:,}.")


def _workflow_of(case: Case, workflows: Mapping[str, Definition]) -> Definition:
    if case.workflow and case.workflow in workflows:
        return workflows[case.workflow]
    workers = {part for each in workflows.values() for part in each.parts() if part is not each}
    tops = [each for each in workflows.values() if each not in workers]
    if case.workflow is None and len(tops) == 1:
        return tops[0]
    raise InvalidInput(f"Case {case.name}: set its `workflow` to one of: {', '.join(workflows)}.")


def _versions(used: set[Definition], wanted: str | None) -> dict[Definition, str | None]:
    """Choose each agent's version once for the whole eval. If each run chose, some would get the canary."""
    files = {each: each.versions.file for each in used if isinstance(each, Agent) and each.versions}
    return {each: (wanted or files[each].live) if each in files else None if files else wanted for each in used}


def _check_case(stage: Stage, case: Case, definition: Definition, version: str | None) -> str | None:
    """Refuse a case that could never run, or whose check could never fail. Returns the version that will run."""
    services, where = stage.runner.services, f"Case {case.name}"
    for expect in case.expectations:
        if missing := [name for name in expect.scorers if name not in stage.scorers]:
            raise InvalidInput(f"{where}: there is no scorer {missing[0]!r}. Add it to your `scorers` dict.")
        if expect.judge and stage.judge is None:
            raise InvalidInput(f"{where} needs a model as judge. Give one with --judge MODEL, or judge=.")
        if expect.judge and stage.judge:
            services.gateway.check(stage.judge, needs_price=False)
        _check_names(where, [*expect.never, *(call.tool for call in expect.calls or ())], [definition])
    _check_stand_ins(where, case, definition)
    if case.memories and not definition.learns:
        raise InvalidInput(f"{where} has memories, and {definition.name} has no memory=True. Remove them.")
    who: dict[str, Any] = {"user": user_of(case, definition), "roles": case.roles, "context": case.context}
    try:
        for turn in case.script:
            new = starting.prepare(services, definition, turn.input, version=version, **who)
    except InvalidInput as error:
        raise InvalidInput(f"{where}: {error}") from None
    return new.version


def _check_stand_ins(where: str, case: Case, definition: Definition) -> None:
    """Refuse a stand-in that no call could match, since the real tool would then run in its place unnoticed."""
    _check_names(where, case.tools, [definition])
    parts = list(definition.parts())
    agents = [part for part in parts if isinstance(part, Agent)]
    for name, stand_ins in case.tools.items():
        tools = [agent.spec.toolbox.by_name[name] for agent in agents if name in agent.spec.toolbox.by_name]
        if not tools and any(part.name == name for part in parts if part is not definition):
            raise InvalidInput(f"{where}: {name} is a worker, and always runs. Give stand-ins for its tools.")
        schemas = [tool.parameters.schema for tool in tools]
        known = {key for schema in schemas for key in schema.get("properties", ())}
        is_open = not known or any(schema.get(key) for schema in schemas for key in _MORE_PARAMETERS)
        if not is_open and (wrong := [key for each in stand_ins for key in each.when if key not in known]):
            raise InvalidInput(f"{where}: {name} has no parameter {wrong[0]!r}. It has: {', '.join(sorted(known))}.")


def _check_names(where: str, names: Iterable[str], definitions: list[Definition]) -> None:
    """A mistyped name in `never` would always pass. Tools that only a run can know cannot be checked."""
    known: list[str] = []
    is_whole = True
    for part in (part for definition in definitions for part in definition.parts()):
        is_whole &= isinstance(part, Agent) and not part.spec.sources
        known += [part.name] * (part not in definitions)
        known += list(part.spec.toolbox.by_name) if isinstance(part, Agent) else []
    listed = [definition.tool_names() for definition in definitions]
    for name in (name for name in names if name not in known):
        if name in (*BUILTINS, ANSWER):
            raise InvalidInput(f"{where}: {name} is built in, and not among a run's calls. Remove it.")
        if is_whole:
            raise InvalidInput(f"{where}: there is no tool {name!r}. {suggestion(name, known)}")
        if None not in listed:
            named_options.refuse_unknown(where, [name], {tool for each in listed for tool in each or ()})
