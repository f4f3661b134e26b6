// Keeps a page up to date by asking for it again and swapping in the parts that changed.
// All HTML is made and escaped on the server. Without this script, every form still works.
"use strict";

const POLL_MS = 2000;
const served = new WeakMap();
const relative = new Intl.RelativeTimeFormat("en", { numeric: "auto" });
const byId = (id) => document.getElementById(id);
let stream = null;
let isRefreshing = false;
let wantsRefresh = false;
let decisions = 0;

const versionOf = (element) => element.dataset.version ?? element.outerHTML;

function showTimes() {
  for (const time of document.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const minutes = Math.trunc((date - Date.now()) / 60000);
    time.title = date.toLocaleString();
    time.textContent =
      minutes === 0 ? (date - Date.now() > 5000 ? "in under a minute" : "just now")
      : Math.abs(minutes) < 60 ? relative.format(minutes, "minute")
      : Math.abs(minutes) < 1440 ? relative.format(Math.trunc(minutes / 60), "hour")
      : date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

// A card keeps its height, so that another request's Approve button never slides under a finger.
function swap(old, fresh, keepsHeight) {
  served.set(fresh, versionOf(fresh));
  if (keepsHeight) fresh.style.minHeight = `${old.offsetHeight}px`;
  old.replaceWith(fresh);
}

// In a list of requests, new ones go last and decided ones stay. Elsewhere, the page follows the server's.
function merge(list, freshList) {
  const isRequests = Boolean(list.dataset.live);
  const wanted = new Set([...freshList.children].map((child) => child.id));
  for (const old of [...list.children]) {
    const isGone = list.dataset.live === "keep" ? old.dataset.open : !isRequests || old.dataset.open || isOver();
    if (!wanted.has(old.id) && isGone) old.remove();
  }
  let previous = null;
  for (const fresh of [...freshList.children]) {
    const old = byId(fresh.id);
    if (!old) {
      served.set(fresh, versionOf(fresh));
      if (isRequests) list.append(fresh);
      else if (previous) previous.after(fresh);
      else list.prepend(fresh);
    } else if (served.get(old) !== versionOf(fresh)) {
      swap(old, fresh, isRequests && old.nextElementSibling);
    }
    previous = byId(fresh.id);
  }
}

const isOver = () => !document.querySelector("[data-poll]");

async function pageOf(response) {
  if (response.redirected && new URL(response.url).pathname.endsWith("/login")) location.reload();
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function refresh() {
  wantsRefresh = true;
  if (isRefreshing) return;
  isRefreshing = true;
  while (wantsRefresh) {
    wantsRefresh = false;
    const url = new URL(location);
    const before = decisions;
    for (const card of document.querySelectorAll("[data-open]")) url.searchParams.append("seen", card.dataset.open);
    try {
      const response = await fetch(url);
      const fresh = await pageOf(response);
      byId("offline").hidden = response.status < 500;
      // A page that was asked for before a decision would show that request as open again.
      if (response.ok && before === decisions) update(fresh);
    } catch {
      byId("offline").hidden = false;
    }
    await new Promise((resolve) => setTimeout(resolve, 300));
  }
  isRefreshing = false;
}

function update(fresh) {
  const wasAtEnd = innerHeight + scrollY >= document.body.scrollHeight - 80;
  document.title = fresh.title;
  for (const list of document.querySelectorAll("[data-live]")) {
    const freshList = fresh.getElementById(list.id);
    if (freshList) merge(list, freshList);
  }
  settle(wasAtEnd);
}

function settle(scrolls) {
  const typing = byId("typing");
  if (typing) {
    const isStored = [...document.querySelectorAll("[data-message]")].some((li) => li.dataset.message === typing.dataset.id);
    if (isStored || !byId("working")) typing.hidden = true;
    if (scrolls) scrollTo(0, document.body.scrollHeight);
  }
  showTimes();
  follow();
}

function follow() {
  const address = byId("following")?.dataset.stream;
  if (!address || document.hidden || (stream && stream.readyState !== EventSource.CLOSED)) return;
  stream = new EventSource(address);
  stream.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.seq) refresh();
    else if (!event.worker) showToken(event);
  };
  stream.addEventListener("end", () => {
    stream.close();
    refresh();
  });
}

function showToken({ type, data }) {
  const typing = byId("typing");
  if (!typing) return;
  if (type === "token_reset" || typing.dataset.id !== data.id) typing.textContent = "";
  typing.dataset.id = data.id ?? "";
  typing.append(data.text ?? "");
  typing.hidden = !typing.textContent;
}

async function decide(form) {
  const card = form.closest("article");
  const buttons = card.querySelectorAll("button");
  const body = new URLSearchParams(new FormData(form));
  buttons.forEach((button) => (button.disabled = true));
  let problem = "The server could not be reached, so this may not have been decided. It is safe to try again.";
  try {
    const page = await pageOf(await fetch(form.action, { method: "POST", body }));
    const [old, fresh] = [byId(card.id), page.getElementById(card.id)];
    decisions += 1;
    problem = fresh ? null : (page.getElementById("problem")?.textContent ?? problem);
    if (fresh && old) {
      if (!old.querySelector("blockquote")) fresh.querySelectorAll("blockquote, a.end").forEach((part) => part.remove());
      swap(old, fresh, old.nextElementSibling);
    }
  } finally {
    buttons.forEach((button) => (button.disabled = false));
    if (problem) alert(problem);
    showTimes();
    refresh();
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) event.preventDefault();
  if ("decides" in form.dataset) {
    event.preventDefault();
    decide(form);
  }
});

// Enter also picks a candidate in a Chinese input method, and must not send then. Safari marks that with 229.
document.addEventListener("keydown", (event) => {
  const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
  if (isPlainEnter && event.target.matches("[data-sends]") && matchMedia("(hover: hover)").matches) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

// A browser allows few connections to one server, so a hidden tab gives its stream up.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) stream?.close();
  else if (!isOver()) refresh();
});

for (const part of document.querySelectorAll("[data-live] > *")) served.set(part, versionOf(part));
settle(true);
setInterval(() => !document.hidden && !isOver() && refresh(), POLL_MS);
setInterval(showTimes, 30000);
