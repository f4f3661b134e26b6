"""Pages for runs that sleep, fan out, are undone, or have been cancelled or pruned."""

import io
import re

from tests.console import desk
from tests.console.visiting import visit
from tests.server.shop import effects
from tests.server.support import until
from waypost.cli.attending import follow
from waypost.cli.output import Screen
from waypost.cli.progress import Progress
from waypost.testing import call


def field(page, name):
    return re.search(rf'name="{name}" value="([^"]*)"', page)[1]


async def test_a_sleeping_run_says_what_it_waits_for_and_takes_one_signal_from_a_double_click(server):
    run = await server.runner.run("listener", "go", user="ann")
    admin, maria = await visit(server, "admin"), await visit(server, "maria")
    page = await admin.get(f"/runs/{run.id}")
    assert "It waits for a signal on invoice." in page and run.wakes_at.isoformat(timespec="seconds") in page
    assert '<h1 dir="auto">go</h1>' in page
    assert "Send the signal" not in await (await visit(server, "ann")).get(f"/runs/{run.id}")
    assert await maria.listed() == [] and "Not found" in await maria.get(f"/runs/{run.id}")

    sent = {"wait": field(page, "wait"), "topic": field(page, "topic"), "value": '{"total": 5}', "is_json": "on"}
    await admin.post(f"/runs/{run.id}/signal", **sent | {"value": '{"total": 5, "total": 900}'})  # It is refused.
    for _ in range(2):
        await admin.post(f"/runs/{run.id}/signal", **sent)
    await server.runner.wait(run.id, 30)
    assert effects() == ["heard {'total': 5}"]
    assert (await server.runner.run("listener", "go", user="ann")).status == "sleeping"
    assert "from admin" in await admin.get(f"/runs/{run.id}")
    assert await admin.listed(show="decided") == []


async def test_a_signal_that_is_typed_as_false_is_a_boolean(server):
    run = await server.runner.run("listener", "go", user="ann")
    admin = await visit(server, "admin")
    await admin.get(f"/runs/{run.id}")
    await admin.post(f"/runs/{run.id}/signal", topic="invoice", value="false")
    await server.runner.wait(run.id)
    assert effects() == ["heard False"]


async def test_items_are_on_their_parents_page_and_in_no_other_list(server):
    run = await server.run("ann", "hello,fail,mail one", "batch")
    ann = await visit(server, "ann")
    page = await ann.get(f"/runs/{run.id}")
    assert "2 of 3 ended" in page and "wants to call" in page
    assert re.findall(r'class="title" dir="auto">([^<]+)', page) == ["mail one", "fail", "hello"]
    assert await ann.listed("/runs") == await ann.listed("/chat") == [run.id]
    items = await ann.listed("/runs", root=run.id)
    assert [(await server.runner.get(each)).title for each in items] == ["hello", "fail", "mail one"]
    assert await ann.listed("/runs", root=run.id, status="failed") == items[1:2]
    assert await (await visit(server, "bob")).listed("/runs", root=run.id) == []
    assert '<progress value="2" max="3">' in run._repr_html_()


async def test_the_command_line_counts_items_as_they_end(server, monkeypatch):
    run = await server.runner.start("batch", "hello,fail,hi")
    await follow(server.runner, run, Progress(Screen(told := io.StringIO())))
    assert told.getvalue().count("items  3 of 3 items ended, 1 failed") == 1

    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    progress = Progress(Screen(drawn := io.StringIO()))
    progress.count_items({"completed": 1, "queued": 1})
    with progress.live():
        pass
    assert re.search("━{10}.*1 of 2 items ended", drawn.getvalue())


async def test_an_undo_first_lists_what_it_will_reverse_and_applies_only_to_that(server):
    run = await server.run("ann", "Book it", "travel")
    admin = await visit(server, "admin")
    early = await admin.get(f"/runs/{run.id}/undo")
    await server.runner.approve(run.pending[0].id)
    refused = await admin.post(f"/runs/{run.id}/undo", listed=field(early, "listed"))
    assert refused.status_code == 409 and effects() == ["mail Booked"]
    assert re.search(r"Will be reversed.*>14<.*>12<.*Cannot be reversed.*send_mail.*It has no undo", refused.text, re.S)

    undo = (await admin.post(f"/runs/{run.id}/undo", listed=field(refused.text, "listed"))).headers["location"]
    (request,) = await until(server.runner.pending)
    assert "could not be undone" in await admin.get(undo.removeprefix("/console"))
    await admin.post(f"/requests/{request.id}/approve")
    await server.runner.wait(request.run_id, 30)
    assert effects() == ["mail Booked", "release 14", "release 12"]
    page = await admin.get(f"/runs/{run.id}")
    assert page.count(">Undone<") == 2 and undo in page


async def test_a_cancelled_runs_plan_is_not_running_and_usage_survives_a_prune(server):
    planned = call("update_plan", steps=[{"title": "Pay", "state": "running"}])
    run = await server.runner.run(desk.agent("keen", planned, *desk.REFUNDS), "Go", user="ann")
    ann = await visit(server, "ann")
    await ann.post(f"/runs/{run.id}/cancel")
    plan = (await ann.get(f"/runs/{run.id}")).partition('id="plan"')[2].partition("</section>")[0]
    assert "Pay" in plan and "running" not in plan

    assert await server.runner.prune(0) == 1
    assert re.search(r'class="total">(\d+)<', await ann.get("/usage"))[1] == "1"


async def test_schedules_are_listed_and_deleted(server):
    await server.runner.schedule("夜间/对账", "support", "0 2 * * *", input="Reconcile", timezone="Asia/Shanghai")
    admin = await visit(server, "admin")
    assert re.search(
        r"夜间/对账.*0 2 \* \* \*.*Asia/Shanghai.*T18:00:00.*Reconcile", await admin.get("/schedules"), re.S
    )
    await admin.post("/schedules/delete", name="夜间/对账")
    assert "Nothing is scheduled." in await admin.get("/schedules")
