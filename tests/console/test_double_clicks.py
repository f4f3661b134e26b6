"""In Chromium: no layout puts another request's button under the second half of a double click."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.console.browsing import button, card_of, desktop_first, press, sign_in, unfold
from tests.server.shop import effects
from tests.server.support import until


async def middle(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@desktop_first
async def test_a_double_click_on_an_edit_pays_only_the_request_that_was_read(server, page):
    run = await server.run("ann", "My lamp is broken", "one_by_one")
    await sign_in(page, server, "maria")
    await unfold(first := card_of(page, run), "Edit")
    await first.get_by_label("amount").fill("10")
    await button(first, "Approve with changes").click(trial=True)
    spot, height = await middle(button(first, "Approve with changes")), (await first.bounding_box())["height"]
    await page.mouse.click(*spot)
    await asyncio.sleep(0.45)
    await page.mouse.click(*spot)

    await expect(page.locator("[data-open]")).to_contain_text("4000")
    await expect(first).to_contain_text("Refunded 10.")
    assert (await first.bounding_box())["height"] >= height - 1
    assert [each.args["amount"] for each in await server.runner.pending()] == [4000]
    assert effects() == ["refund 1042 10"]


# This clicks on a button as soon as it has come to its place, wherever that is. So it holds for any layout.
CLICK_SOON = """async (selector) => {
  const box = () => document.querySelector(selector)?.getBoundingClientRect();
  const changes = { subtree: true, childList: true, attributes: true };
  const change = () => new Promise((done) => new MutationObserver(done).observe(document.body, changes));
  for (const before = box()?.top; box()?.top === before; ) await change();
  document.querySelector(selector).scrollIntoView({ block: "center" });
  const hit = document.elementFromPoint(box().left + box().width / 2, box().top + box().height / 2);
  hit.click();
  return hit.tagName;
}"""


@desktop_first
@pytest.mark.parametrize("cause", ["it arrives", "a form above it closes"])
async def test_a_button_that_has_just_come_to_its_place_takes_no_click(server, page, cause):
    is_new = cause == "it arrives"
    run = await server.run("ann", "My lamp is broken", "one_by_one" if is_new else "both_at_once")
    await sign_in(page, server, "admin", f"/chat/{run.id}" if is_new else "")
    first = card_of(page, run)
    await unfold(first, "Edit")
    await button(first, "Approve with changes").click(trial=True)
    other = f'article:not(#request-{run.pending[0].id}) form[action$="/approve"] button'
    if not is_new:
        await page.locator(other).click(trial=True)
    clicking = asyncio.ensure_future(page.evaluate(CLICK_SOON, other))
    await (press(first, "Approve with changes") if is_new else first.locator("[open] > summary.button").click())
    assert await clicking != "BUTTON"

    async def is_decided():
        return 4000 not in [each.args["amount"] for each in await server.runner.pending()]

    assert not await is_decided()
    await page.locator(other).click()
    await until(is_decided)


@desktop_first
async def test_a_chat_stays_open_if_a_card_leaves_it_while_its_decision_is_on_its_way(server, page):
    run = await server.run("ann", "My lamp is broken", "one_by_one")
    await sign_in(page, server, "admin", f"/chat/{run.id}")
    card = await (first := card_of(page, run)).element_handle()

    async def answer_late(route):
        response = await route.fetch()
        await expect(first).to_have_count(0)
        await route.fulfill(response=response)

    await page.route("**/approve", answer_late, times=1)
    await page.evaluate("navigation.addEventListener('navigate', () => (window.hasLeft = true))")
    await press(first, "Approve")
    await page.wait_for_function("(card) => !card.isConnected && !card.ariaBusy", arg=card)
    assert not await page.evaluate("window.hasLeft") and page.url.endswith(f"/chat/{run.id}")


@pytest.mark.parametrize("size", ["phone"], indirect=True)
async def test_a_double_click_that_closes_a_bar_does_not_reach_the_button_below_it(server, page):
    run = await server.run("ann", "My lamp is broken", "both_at_once")
    await sign_in(page, server, "maria")
    await unfold(first := card_of(page, run), "Edit")
    await first.get_by_label("Select").check()
    await (below := button(first, "Approve with changes")).click(trial=True)
    spot = await middle(button(page, "Clear"))
    await page.evaluate("(by) => scrollBy(0, by)", (await middle(below))[1] - spot[1])
    # The page hears of a scroll with the next frame. Until then, it takes it for a move of its buttons.
    await page.evaluate("new Promise((done) => requestAnimationFrame(() => done()))")
    await below.evaluate("(it) => Promise.all(it.getAnimations().map((each) => each.finished))")
    await page.evaluate("addEventListener('submit', () => (window.isSent = true))")
    await page.mouse.dblclick(*spot)
    assert (
        await page.evaluate("([x, y]) => document.elementFromPoint(x, y).textContent", spot) == "Approve with changes"
    )
    assert not await page.evaluate("window.isSent")
