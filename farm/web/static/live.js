// A live page asks for itself again, and swaps in the parts that changed. The server does all the rendering.
const EVERY_MS = 2000;
const log = document.getElementById("log");

function isInUse(part) {
  const selection = getSelection();
  return part.matches(":active") || (!selection.isCollapsed && selection.containsNode(part, true));
}

function swap(part, fresh) {
  const focused = part.contains(document.activeElement) && document.activeElement.getAttribute("href");
  part.replaceWith(fresh);
  if (focused) fresh.querySelector(`a[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

function extendLog(fresh) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  if (fresh.textContent) log.append(fresh.textContent);
  log.dataset.position = fresh.dataset.position;
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function refresh() {
  const address = new URL(location.pathname + location.search, location.origin);
  if (log) address.searchParams.set("after", log.dataset.position);
  const answer = await fetch(address, { signal: AbortSignal.timeout(30000) });
  if (answer.status >= 500) throw new Error(answer.statusText);
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const parts = [...document.querySelectorAll("[data-part]")];
  // A job that has ended or was retried, or a farm that is back, has a page of another make.
  if (!parts.length || page.body.dataset.live !== document.body.dataset.live) return location.reload();
  document.title = page.title;
  for (const part of parts) {
    const fresh = page.getElementById(part.id);
    if (!fresh.isEqualNode(part) && !isInUse(part)) swap(part, fresh);
  }
  if (log) extendLog(page.getElementById("log"));
}

async function keepFresh() {
  const notice = document.getElementById("stale");
  try {
    if (!document.hidden) await refresh();
    notice.hidden = true;
  } catch {
    notice.hidden = false;
  }
  setTimeout(keepFresh, EVERY_MS);
}

// A choice by mouse or touch applies at once. Keys pass over other choices on their way, so they end with Enter.
let isByKeys = false;
document.addEventListener("keydown", ({ key }) => (isByKeys = key !== "Enter"));
document.addEventListener("pointerdown", () => (isByKeys = false));

function apply(menu) {
  if (!menu.matches("select")) return;
  const drawn = [...menu.options].findIndex((option) => option.defaultSelected);
  if (menu.selectedIndex !== Math.max(drawn, 0)) menu.form.requestSubmit();
}

document.addEventListener("change", ({ target }) => isByKeys || apply(target));
document.addEventListener("keyup", ({ key, target }) => key === "Enter" && apply(target));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("select")) return;
  event.preventDefault(); // it would open the list
  apply(event.target);
});

document.addEventListener("submit", () => sessionStorage.setItem("focus", document.activeElement.name ?? ""));

// After Back, a browser shows the choices with which the page was left, and not those that it was made for.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const form of document.forms) form.reset();
  const name = sessionStorage.getItem("focus");
  sessionStorage.removeItem("focus");
  if (name) document.querySelector(`[name="${CSS.escape(name)}"]:not([type=hidden])`)?.focus();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const command = target.previousElementSibling;
  // Over plain HTTP a browser lends no clipboard, and the selection is ready to be copied.
  if (!navigator.clipboard) return getSelection().selectAllChildren(command);
  await navigator.clipboard.writeText(command.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), EVERY_MS);
});

if (log) log.scrollTop = log.scrollHeight;
if ("live" in document.body.dataset) setTimeout(keepFresh, EVERY_MS);
