"""A client's resume as decisions on the thread's run, taken all together or not at all."""

from waypost.records import Request, Run
from waypost.runs import decisions
from waypost.server.protocol import pauses, tickets
from waypost.server.protocol.bodies import NewRun
from waypost.server.protocol.client import Client
from waypost.server.protocol.states import pin_of
from waypost.storage import items, threads, views
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, find_run
from waypost.storage.threads import Thread


async def resume(client: Client, thread: Thread, run_id: str, body: NewRun, modes: list[str]) -> tuple[Run, int]:
    """The run, and the number of its last event before the decisions."""
    service, caller, named = client.service, client.caller, body.named_checkpoint
    assert body.command is not None

    def look(tx: Tx) -> tuple[list[Request], str | None]:
        # In one snapshot with the open requests: a repeat that comes late sees the first one's decision.
        pending = views.pending_of(tx, run_id)
        newest = threads.newest_checkpoint(tx, find_run(tx, run_id))
        doubt: str | None = "Its checkpoint is not the thread's newest."
        if named and "~" in named:
            doubt = None if named.endswith(pin_of([pause.id for pause in pauses.pauses_of(pending)])) else doubt
        elif named is None or (newest is not None and named == newest["id"]):
            doubt = tickets.why_ambiguous(tx, client, thread, body, pending)
        return pending, doubt

    pending, doubt = await service.read(look)
    if doubt == tickets.TOO_SOON:
        await tickets.stamp(client, thread)  # More clicks may be held back behind this one.
    matched = pauses.match(pauses.pauses_of(pending), body.command.resume, doubt)
    for request in (request for pause, _ in matched for request in pause.requests):
        await service.need_to_decide(caller, request, "resume")
    decided = [each for pause, value in matched for each in pause.decided(value, caller)]
    definition = await service.runner.code_for(run_id)
    # The item of a map may be of another workflow. Its request holds what is needed to check a decision.
    code = {request.run_id: definition if request.run_id == run_id else None for request, _ in decided}
    for request, decision in decided:
        decisions.check(request, decision, code[request.run_id])

    def lock(tx: Tx) -> Row:
        return find_run(tx, run_id, lock=True) if code.keys() == {run_id} else items.lock_from_below(tx, run_id)

    def apply(run: RunTx) -> tuple[list[RunTx], int]:
        before = run["events"]
        run.keep_modes(modes)
        for request, decision in decided:
            decisions.apply(run.other(request.run_id), request.id, decision, code[request.run_id])
        tickets.use_up(run.tx, client, thread, body)
        return [run.other(id) for id in code], before

    if body.wants_tokens:
        await service.expect_follower(run_id)
    changed, before = await decisions.commit(service.runner.services.store, lock, apply)
    run = await service.runner.get(run_id)
    for held in changed:
        if service.runner.queue and held["status"] in ("queued", "running"):
            await service.runner.queue.put(held)
    return run, before
