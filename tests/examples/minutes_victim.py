"""Starts a run for each meeting, and stalls halfway through each one's parts, for the test to kill."""

import asyncio
import json
import sys
from pathlib import Path

from tests.examples.minutes_kit import first_and_last, lines_in, pipeline
from waypost import AsyncRunner
from waypost.testing import ScriptedModel

PART_TOKENS = 1000


def logged(log, stall_after=None):
    """A scripted model that logs each part that it answers, in a file that Waypost knows nothing of."""
    answered = []

    class Logged(ScriptedModel):
        async def _agenerate(self, messages, *args, **kwargs):
            if len(answered) == stall_after:
                await asyncio.Event().wait()
            answered.append(messages)
            with Path(log).open("a") as file:
                print(json.dumps(lines_in(messages)), file=file)
            return await super()._agenerate(messages, *args, **kwargs)

    return Logged(first_and_last)


async def main(db, folder, halves):
    async with AsyncRunner(db=db) as runner:
        for name, half in json.loads(halves).items():
            workflow = pipeline(logged(f"{name}.log", half), transcripts=folder, part_tokens=PART_TOKENS)
            run = await runner.start(workflow, name, thread=name)
            while sum(event.type == "model" for event in await runner.events(run.id)) < half:
                await asyncio.sleep(0.05)
        print("halfway", flush=True)
        await asyncio.sleep(120)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
