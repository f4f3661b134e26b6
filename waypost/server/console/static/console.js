// Sends forms without leaving the page, and handles its small controls. All HTML is made and escaped on the server.
// Without scripts, pages do not update and lists cannot grow, but every form still works.
import { addItem, dropDrafts, keepDraft, restoreDrafts } from "./drafts.js";
import { byId, pageOf, refresh, swap, toEnd } from "./live.js";
import "./steady.js";

const sending = new WeakSet();

function tell(problem) {
  byId("toast").hidden = !problem;
  byId("toast").firstElementChild.replaceChildren(...(problem ?? []));
}

function showMistake(part) {
  const first = part.querySelector("[autofocus]");
  first?.focus({ preventScroll: true });
  first?.scrollIntoView({ block: "center" });
}

async function send(form, address) {
  const body = new URLSearchParams(new FormData(form));
  const response = await fetch(address, { method: "POST", body });
  const page = await pageOf(response);
  if (!page) return;
  // A card may have been renewed or removed while the form was on its way.
  const sent = form.closest("article, [data-swaps]");
  const part = byId(sent?.id);
  const fresh = part && page.getElementById(part.id);
  if (response.ok && "leaves" in form.dataset) return location.assign(response.url);
  if (!response.ok && !fresh) return tell(page.getElementById("problem")?.childNodes ?? ["That did not work. Try again."]);
  if (response.ok) dropDrafts(sent?.dataset.request ?? form.dataset.draft);
  if (!response.ok || sent?.dataset.request) {
    if (fresh) swap(part, fresh);
    if (!response.ok) showMistake(fresh);
  } else if ("clears" in form.dataset) {
    const box = form.elements.text;
    box.value = box.value.startsWith(body.get("text")) ? box.value.slice(body.get("text").length) : box.value;
    if (box.value) keepDraft(form);
    toEnd();
  } else if ("reloads" in form.dataset) {
    return location.reload();
  } else if (!("stays" in form.dataset)) {
    return location.assign(response.url);
  }
  refresh({ isOutdated: true });
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if ("plain" in form.dataset) return sessionStorage.clear();
  if (form.method !== "post" || !document.body.dataset.me) return;
  event.preventDefault();
  const whole = form.closest("article") ?? form;
  if (sending.has(whole) || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  sending.add(whole);
  whole.ariaBusy = "true";
  tell(null);
  try {
    await send(form, event.submitter?.getAttribute("formaction") ?? form.getAttribute("action"));
  } catch {
    tell(["The server could not be reached, so this may not have been done. It is safe to try again."]);
  } finally {
    sending.delete(whole);
    whole.ariaBusy = null;
  }
});

function countPicked() {
  const picked = byId("picked");
  const text = `${document.querySelectorAll(".pick:checked").length} selected`;
  if (picked && picked.textContent !== text) picked.textContent = text;
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  const { dataset, form } = button;
  const item = button.closest("li");
  if ("dismiss" in dataset) tell(null);
  if ("pick" in dataset) document.querySelectorAll(".pick").forEach((box) => (box.checked = dataset.pick === "all"));
  if ("add" in dataset) addItem(button.parentElement.querySelector("[data-list]")).querySelector("label > :nth-child(2)")?.focus();
  if ("move" in dataset) item.previousElementSibling && item.after(item.previousElementSibling);
  if ("remove" in dataset) item.remove();
  if ("add" in dataset || "move" in dataset || "remove" in dataset) keepDraft(form);
  countPicked();
});

// Enter also picks a candidate in a Chinese input method, and must not send then. Safari marks that with 229.
document.addEventListener("keydown", (event) => {
  const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
  if (isPlainEnter && event.target.matches("[data-sends]") && matchMedia("(hover: hover)").matches) {
    event.preventDefault();
    const button = [...event.target.form.elements].find((each) => each.type === "submit");
    if (button) event.target.form.requestSubmit(button);
  }
});

for (const name of ["change", "renewed"]) document.addEventListener(name, countPicked);
addEventListener("pageshow", countPicked);
restoreDrafts(document);
if (!location.hash) toEnd();
