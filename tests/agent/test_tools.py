"""Defining tools, validating calls, and what happens when tools fail."""

import datetime
import json
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Annotated

import httpx
import pytest
from langchain_core import tools as langchain
from pydantic import BaseModel, Field, field_validator

from tests.promises.world import until
from waypost import Agent, InvalidInput, Runner, ToolContext, ToolError, tool
from waypost.testing import ScriptedModel, call
from waypost.tools.invoking import _PASSING_ERRORS


def results(runner, tools, *lines, **options):
    run = runner.run(Agent("a", model=ScriptedModel([*lines, "done"]), tools=tools), "Go.", **options)
    assert run.output == "done", (run.error, run.pending)
    return [message.text for message in run.messages if message.type == "tool"]


@dataclass
class Receipt:
    total: Decimal
    day: datetime.date


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Receipt(Decimal("1.10"), datetime.date(2026, 1, 2)), '{"total":"1.10","day":"2026-01-02"}'),
        (b"\xff\x00", '{"base64":"/wA="}'),
        (
            {"lc": 2, "type": "constructor", "id": ["os", "system"]},
            '{"lc":2,"type":"constructor","id":["os","system"]}',
        ),
        ({1: float("nan"), "big": 10**30, "set": {2, 1}}, f'{{"1":"nan","big":{10**30},"set":[1,2]}}'),
        ("a\0b\ud800", "a\0b?"),
        (None, "The call succeeded, and returned nothing."),
        ([], "[]"),
    ],
)
def test_a_result_is_stored_as_inert_data(runner, world, value, text):
    run = runner.run(
        world.agent(
            [call("give"), call("refund", order="1")],
            "done",
            tools=[tool(lambda: value, name="give"), world.refund],
        ),
        "Go.",
    )
    assert runner.approve(run.pending[0].id).messages[2].text == text


def test_a_result_that_cannot_be_stored_is_no_reason_to_call_again(runner, tmp_path):
    opened = []

    def save():
        opened.append((tmp_path / "file").open("w+"))
        return opened[0]

    [text] = results(runner, [save], call("save"))
    opened[0].close()
    assert len(opened) == 1 and "succeeded" in text and "TextIOWrapper cannot be stored" in text


def test_arguments_are_validated_and_converted(runner):
    class Line(BaseModel):
        sku: str

    def order(lines: list[Line], day: datetime.date, json: Annotated[int, Field(gt=0)] = 1, _id: str = Field("x")):
        return [type(lines[0]).__name__, day.year, json, _id]

    good = {"lines": [{"sku": "a"}], "day": "2026-01-02"}
    wrong = [good | {"json": 0}, {"day": "soon"}, good | {"lines": [{"sku": "a", "colour": "red"}]}]
    small, missing, invented, fine = results(runner, [order], *(call("order", args) for args in [*wrong, good]))
    assert "json: Input should be greater than 0" in small
    assert "lines: Field required" in missing and "day:" in missing
    assert "lines.0.colour: there is no such field" in invented
    assert fine == '["Line",2026,1,"x"]'


def test_a_langchain_tool_is_a_write_whose_validators_run_once(runner):
    class Args(BaseModel):
        amount: int

        @field_validator("amount")
        @classmethod
        def cents(cls, amount):
            assert amount > 0, "must be positive"
            return amount * 100

    @langchain.tool(args_schema=Args)
    def pay(amount):
        """Pay."""
        return f"{amount} cents"

    @langchain.tool
    async def greet(name: str):
        """Greet."""
        return f"hi {name}"

    refused, paid, greeted = results(
        runner, [pay, greet], call("pay", amount=-1), call("pay", amount=2), call("greet", name="x")
    )
    assert ("must be positive" in refused, paid, greeted, tool(pay).effect) == (
        True,
        "200 cents",
        "hi x",
        "write",
    )


def test_reads_run_together_and_after_the_writes_before_them(runner, world):
    both = threading.Barrier(2, timeout=20)

    @tool(effect="read")
    def count(n: int):
        both.wait()
        return len(world.effects)

    turn = [call("mail", to="a"), call("count", n=1), call("count", n=2), call("mail", to="b")]
    assert results(runner, [count, world.mail], turn) == ["sent", "1", "1", "sent"]


@pytest.mark.parametrize(
    ("error", "tries"),
    [(ConnectionError("x"), 3), (KeyError("x"), 1), (ToolError("x"), 1), (SystemExit(1), 1)],
)
def test_a_read_is_tried_again_only_for_passing_faults(runner, error, tries):
    made = []

    @tool(effect="read")
    def look():
        made.append(1)
        raise error

    assert results(runner, [look], call("look"))[0].startswith("Error: ") and len(made) == tries


@pytest.mark.parametrize("path", _PASSING_ERRORS)
def test_each_error_that_is_tried_again_is_a_class_of_its_library(path):
    assert issubclass(resolve_name(path), Exception)


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        ("botocore.exceptions.ReadTimeoutError", {"endpoint_url": "a bucket"}),
        ("google.auth.exceptions.TransportError", {}),
        ("playwright.sync_api.TimeoutError", {"message": "no page"}),
        ("sqlalchemy.exc.TimeoutError", {}),
    ],
)
def test_a_read_is_tried_again_after_a_common_librarys_time_out(runner, path, arguments):
    made = []

    @tool(effect="read", retries=1)
    def look():
        made.append(1)
        raise resolve_name(path)(**arguments)

    results(runner, [look], call("look"))
    assert len(made) == 2


def test_an_error_is_not_tried_again_for_its_name_alone(runner):
    made = []

    @tool(effect="read")
    def look(own: bool):
        made.append(own)
        raise type("Timeout", (Exception,), {})("the player is benched") if own else httpx.ReadTimeout("no reply")

    results(runner, [look], [call("look", own=True), call("look", own=False)])
    assert sorted(made) == [False, False, False, True]


def test_a_read_that_hangs_times_out(runner):
    never = threading.Event()
    look = tool(lambda: never.wait(60), name="look", effect="read", timeout=0.05, retries=0)
    assert results(runner, [look], call("look")) == ["Error: It timed out after 0.05 s."]
    never.set()


def test_a_credential_in_an_error_is_not_stored(runner):
    def look():
        raise ValueError("cannot reach postgresql://app:s3cretpass@db/shop")

    assert "s3cretpass" not in results(runner, [tool(look, effect="read")], call("look"))[0]


def test_cached_and_stale_results_are_kept_apart_by_user_and_context(runner):
    down, made = [], []

    def balance(ctx: ToolContext):
        made.append(1)
        if down:
            raise OSError("down")
        return f"{ctx.user} {ctx.get('shop')}"

    def ask(each, **options):
        return results(runner, [each], call("balance"), **options)[0]

    cached, stale = tool(balance, effect="read", cache=60), tool(balance, effect="read", fallback="stale")
    who = [{"user": "ann"}, {"user": "bob"}, {"user": "ann", "context": {"shop": 2}}, {"user": "ann"}]
    assert ([ask(cached, **each) for each in who], len(made)) == (
        ["ann None", "bob None", "ann 2", "ann None"],
        3,
    )
    ask(stale, user="eve")
    down.append(1)
    assert ask(stale, user="eve").startswith("eve None\n\n[This result is stale")
    assert ask(stale, user="joe") == "Error: OSError: down"
    assert ask(tool(balance, effect="read", fallback=lambda: "spare"), user="joe").startswith("spare\n\n[")


def test_a_write_that_meets_an_open_breaker_waits_then_runs(db, world, monkeypatch):
    monkeypatch.setenv("WAYPOST_GATEWAY__TOOL_BREAKER", '{"min_calls": 1, "cooldown": 0.05}')
    clock = SimpleNamespace(now=1000.0, monotonic=time.monotonic, time=lambda: clock.now)
    monkeypatch.setattr("waypost.models.controls.time", clock)
    errors = [OSError("down")]

    def pay():
        if errors:
            raise errors.pop()
        world.log("charge x")

    with Runner(db=db) as runner:
        agent = world.agent(call("pay"), "done", tools=[pay])
        runner.run(agent, "Go.")
        run = runner.start(agent, "Go.")
        until(lambda: "breaker" in [event.type for event in runner.events(run.id)])
        assert (runner.get(run.id).status, world.effects) == ("running", [])
        clock.now += 1
        run = runner.wait(run.id)
        states = [event.data["state"] for event in runner.events(run.id) if event.type == "breaker"]
    assert (run.output, world.effects, states[0], states[-1]) == ("done", ["charge x"], "waiting", "closed")


def test_a_tools_concurrency_limit_holds(runner):
    running, most = [], []

    @tool(effect="read", concurrency=1)
    def look(n: int):
        running.append(n)
        threading.Event().wait(0.02)
        most.append(len(running))
        running.remove(n)

    results(runner, [look], [call("look", n=n) for n in range(4)])
    assert most == [1] * 4


def test_a_forbidden_tool_is_neither_offered_nor_run(runner, world):
    model = ScriptedModel([call("mail", to="x"), "done"], by_turn=True)
    agent = Agent("a", model=model, tools=[world.look, tool(world.mail, roles=["admin", "mailer"])])
    assert "no tool named 'mail'" in runner.run(agent, "Go.", roles=["staff"]).messages[2].text
    assert "mail" not in model.offered[0] and world.effects == []
    runner.run(agent, "Go.", roles="mailer")
    assert world.effects == ["mail x"]


def test_with_many_tools_the_best_are_offered_and_others_can_be_found(runner):
    names = [f"read_{thing}" for thing in ["weather", "stock", "天气", "news", "maps", "mail", "diary"]] + [
        f"filler{n}" for n in range(20)
    ]
    tools = [tool(lambda: "ok", name=name, description=name.replace("_", " "), effect="read") for name in names]
    model = ScriptedModel([call("search_tools", query="diary"), call("read_diary"), "done"])
    run = runner.run(
        Agent("a", model=model, tools=[*tools[7:], *tools[:7]], planning="never", questions=False),
        "What is the weather?",
    )
    assert (
        model.offered[0][0] == "read_weather" and len(model.offered[0]) <= 13 and "read_diary" not in model.offered[0]
    )
    assert "read_diary" in model.offered[1] and runner.replay(run.id).ok


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (
            lambda: Agent("a", model="m", tools=[tool(print, name="x", schema={}), tool(print, name="x", schema={})]),
            "two tools named x",
        ),
        (lambda: tool(lambda: 1), "has no name"),
        (lambda: tool(lambda: (yield), name="x"), "does nothing"),
        (lambda: tool(lambda **kwargs: 1, name="x"), "schema="),
        (lambda: tool(lambda: 1, name="x", effect="delete"), "not known"),
        (lambda: tool(lambda: 1, name="x", aproval=True), "no option aproval"),
        (lambda: tool(lambda: 1, name="x", approval="yes"), "neither a bool"),
        (lambda: tool(lambda: 1, name="x", repeatable="no"), "True or False"),
        (lambda: tool(lambda: 1, name="x", concurrency=2.5), "whole number"),
        (lambda: tool(lambda: 1, name="x", expires=float("inf")), "Leave it out"),
        (lambda: tool(lambda: 1, name="x", cache=5), "must really run"),
        (lambda: tool(lambda **k: 1, name="x", schema={"type": "nope"}), "not JSON Schema"),
    ],
)
def test_a_wrong_definition_says_what_to_do(define, words):
    with pytest.raises(InvalidInput, match=words):
        define()


def _first_choice(choices):
    """A ground truth lists the values that each argument may have. "" means that it may be left out."""
    if isinstance(choices, dict):
        return {
            name: _first_choice(next(v for v in values if v != ""))
            for name, values in choices.items()
            if set(map(repr, values)) != {"''"}
        }
    return [_first_choice(each) for each in choices] if isinstance(choices, list) else choices


def test_every_bfcl_function_registers_and_validates(shared_data):
    import re

    from jsonschema import Draft202012Validator

    def lines(name):
        return [json.loads(line) for line in (shared_data / "bfcl" / name).read_text().splitlines()]

    everything, fitting = {}, 0
    for part in ("simple_python", "multiple"):
        for question, truth in zip(lines(f"{part}.jsonl"), lines(f"{part}.answers.jsonl"), strict=True):
            tools = {
                f["name"]: tool(lambda **args: args, name=f["name"], schema=f["parameters"])
                for f in question["function"]
            }
            everything = tools | everything
            [(name, choices)] = truth["ground_truth"][0].items()
            parameters, args = tools[name].parameters, _first_choice(choices)
            listed = parameters.schema["properties"]
            if not (Draft202012Validator(parameters.schema).is_valid(args) and args.keys() <= listed.keys()):
                continue
            fitting += 1
            assert parameters.check(args).values == args
            wrong = [("invented", args | {"invented": 1})]
            wrong += [
                (field, {k: v for k, v in args.items() if k != field}) for field in parameters.schema["required"][:1]
            ]
            wrong += [(field, args | {field: None}) for field in args if "type" in listed[field]][:1]
            for field, bad in wrong:
                with pytest.raises(InvalidInput, match=re.escape(field)):
                    parameters.check(bad)
    names = Agent("all", model="m", tools=everything.values()).spec.toolbox.specs
    assert len(names) == 589 and all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert fitting > 570


def test_what_a_partial_has_bound_is_hidden_from_the_model(runner):
    def balance(currency: str, account: str):
        return f"{account} {currency}"

    bound = tool(partial(balance, account="ann"), effect="read")
    lines = call("balance", currency="EUR", account="bob"), call("balance", currency="EUR")
    assert "ann" not in str(bound.parameters.schema) and results(runner, [bound], *lines)[1] == "ann EUR"
