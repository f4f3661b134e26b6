"""The console in Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.server.shop import effects

QUIET = "gpu quic background-networking component-update sync"
expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    async with async_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        page, faults = await browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        yield page
        await browser.close()
        assert faults == []


async def sign_in(page, server, who):
    await page.goto(server.url)
    await page.get_by_label("Token").fill(server.tokens[who])
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()


async def test_sign_in_start_a_run_edit_and_approve_a_refund_and_watch_it_complete(server, page):
    await sign_in(page, server, "admin")
    await page.get_by_role("link", name="Chat").click()
    await page.get_by_label("Message").fill("refund 我的台灯")
    await page.get_by_role("button", name="Start").click()
    await expect(page.get_by_role("heading", name="support wants to call refund")).to_be_visible()

    await page.get_by_text("Edit", exact=True).click()
    await expect(page.get_by_role("button", name="Approve", exact=True)).to_be_hidden()
    await page.get_by_label("amount").fill("ten")
    await page.get_by_role("button", name="Approve with changes").click()
    await expect(page.get_by_role("alert")).to_contain_text("must be a number")
    await page.get_by_label("amount").fill("10")
    await page.get_by_role("button", name="Approve with changes").dblclick()
    await expect(page.locator("#said")).to_contain_text("Done: Refunded 10.")
    await expect(page.locator(".pill")).to_have_text("completed")
    assert effects() == ["refund 1042 10"]

    await page.get_by_label("Message").fill("hold go")
    await page.get_by_label("Message").press("Enter")
    await expect(page.locator(".pill")).to_have_text("running")
    await page.get_by_role("link", name="View run").click()
    await expect(page.get_by_role("img", name="now at execute")).to_be_visible()
    Path("go").touch()
    await expect(page.locator("#output")).to_contain_text("Done: There.")
    await expect(page.locator("#timeline li").last).to_contain_text("Completed")


async def test_on_a_phone_the_inbox_updates_live_and_settles_every_kind(server, page):
    await page.set_viewport_size({"width": 360, "height": 740})
    await sign_in(page, server, "maria")
    await expect(page.get_by_text("Nothing is waiting.")).to_be_visible()
    asked = [("refund", "support"), (f"mail {'x' * 300}", "support"), ("ask", "support"), ("ship", "support")]
    runs = [await server.run("ann", *each) for each in [*asked, ("refund", "hasty")]]
    taken, mail, question, doubt, stuck = (page.locator(f"#request-{run.pending[0].id}") for run in runs)
    await mail.get_by_text("Reject", exact=True).first.click()
    await mail.get_by_label("Reason").fill("太长了")
    await expect(stuck).to_be_visible()
    assert await page.evaluate("document.documentElement.scrollWidth") == 360

    height = (await taken.bounding_box())["height"]
    await server.post("admin", f"/api/requests/{runs[0].pending[0].id}/approve")
    await expect(taken).to_contain_text("Already approved by admin")
    assert (await taken.bounding_box())["height"] >= height - 1

    await mail.get_by_role("button", name="Reject").last.click()
    await question.get_by_label("Answer").fill("1042")
    await question.get_by_role("button", name="Answer").click()
    await doubt.get_by_label("It happened").check()
    await doubt.get_by_label("Its result").fill("Parcel 9")
    await doubt.get_by_role("button", name="Settle").click()
    await stuck.get_by_text("End the run").first.click()
    await stuck.get_by_role("button", name="End the run").last.click()
    await expect(page.get_by_text("Nothing is waiting.")).to_be_visible()
    decided = [await server.runner.request(run.pending[0].id) for run in runs[1:]]
    assert [(each.state, each.value, each.decided_by) for each in decided] == [
        ("rejected", "太长了", "maria"),
        ("answered", "1042", "maria"),
        ("happened", "Parcel 9", "maria"),
        ("rejected", None, "maria"),
    ]
