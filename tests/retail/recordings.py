"""The recorded conversations, as a model server and as a customer."""

import asyncio
import json
import os
import signal
from pathlib import Path

from langchain_core.messages import convert_to_messages
from langchain_openai import ChatOpenAI

from examples.retail.agent import support_agent
from examples.retail.score import ENDINGS
from examples.retail.shop import Shop
from tests.models.loopback import Say, error
from waypost import AsyncRunner
from waypost.storage import crashpoints


def load(folder):
    lines = (folder / "conversations.jsonl").read_text().splitlines()
    return {each["task_id"]: each for each in map(json.loads, lines)}


def said_by(role, conversation):
    return [message for message in conversation["messages"] if message["role"] == role]


def customer_lines(conversation):
    lines = [message["content"] for message in said_by("user", conversation)]
    assert any(ending in lines[-1] for ending in ENDINGS)
    return lines[:-1]


def recorded_calls(conversation):
    """Each as (name, arguments, the message with its result)."""
    made = [call for message in said_by("assistant", conversation) for call in message["tool_calls"] or ()]
    results = {message["tool_call_id"]: message for message in said_by("tool", conversation)}
    return [(c["function"]["name"], json.loads(c["function"]["arguments"]), results[c["id"]]) for c in made]


def answering(conversations):
    """For `Loopback`. The model's name is the task's id, and the history must have the recording's shape."""

    def reply(body):
        recorded = conversations[body["model"]]["messages"]
        sent = [message for message in body["messages"] if message["role"] != "system"]
        if [_shape(each) for each in sent] != [_shape(each) for each in recorded[: len(sent)]]:
            return error(400, "The history is not the recorded one.")
        message = recorded[len(sent)]
        calls = [(c["function"]["name"], c["function"]["arguments"], c["id"]) for c in message["tool_calls"] or ()]
        usage = (message["usage"]["prompt_tokens"], message["usage"]["completion_tokens"])
        return Say(message["content"] or "", tuple(calls), usage=usage)

    return reply


def as_reply(message):
    """For `ScriptedModel`."""
    return convert_to_messages(
        [message | {"content": message["content"] or "", "tool_calls": message["tool_calls"] or []}]
    )[0]


def _shape(message):
    if message["role"] == "tool":
        return message["tool_call_id"]
    return message["role"], message.get("content") or "", [c["id"] for c in message.get("tool_calls") or ()]


def model_for(task_id, url):
    return ChatOpenAI(model=task_id, base_url=url, api_key="none", max_retries=0)


async def converse(runner, agent, conversation):
    """Say the customer's lines and approve every change. After a crash, this goes on where it was."""
    runs, task_id = [], conversation["task_id"]
    for number, line in enumerate(customer_lines(conversation)):
        run = await runner.run(agent, line, thread=task_id, key=f"{task_id}/{number}")
        while run.status == "waiting":
            assert run.pending[0].kind == "approval", run.pending[0]
            run = await runner.approve(run.pending[0].id, by="maria")
        assert run.status == "completed", run.error
        runs.append(run)
    return runs


def count_changes(shop):
    with shop.books() as books:
        return books.connection.execute("SELECT count(*) FROM changes").fetchone()[0]


def converse_until_killed(conversation, url, db, shop_path, policy, point, changes):
    """In a child process: SIGKILL at the commit named `point`, once the shop has had so many changes."""
    shop = Shop(Path(shop_path))

    def kill(reached):
        if reached == point and count_changes(shop) >= changes:
            os.kill(os.getpid(), signal.SIGKILL)

    async def work():
        agent = support_agent(shop, model_for(conversation["task_id"], url), policy)
        async with AsyncRunner(agent, db=db) as runner:
            crashpoints.listener = kill
            await converse(runner, agent, conversation)

    asyncio.run(work())
