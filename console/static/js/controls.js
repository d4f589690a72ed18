// Behaviour that markup asks for with data attributes, since the content security policy allows no inline script.
import { toast } from "./toast.js";

function onClick(selector, handle) {
  document.addEventListener("click", (event) => {
    const element = event.target.closest(selector);
    if (element) handle(element, event);
  });
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll("details.menu[open]")) {
    if (!menu.contains(except)) menu.open = false;
  }
}

onClick("[data-copy]", async (button) => {
  const source = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(source.textContent);
    toast("Copied.", 2);
  } catch {
    // The clipboard is closed to pages served over plain HTTP from another host.
    getSelection().selectAllChildren(source);
    toast("Selected. Press Ctrl+C or ⌘C to copy.");
  }
});

onClick("[data-open]", (button) => {
  closeMenus(null);
  document.getElementById(button.dataset.open).showModal();
});
onClick("[data-close]", (button) => button.closest("dialog").close());

onClick("[data-switch-theme]", () => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  if (root.dataset.theme === system) {
    delete root.dataset.theme;
    localStorage.removeItem("theme");
  } else {
    localStorage.setItem("theme", root.dataset.theme);
  }
  document.dispatchEvent(new Event("theme:changed"));
});

onClick("tr:has([data-row])", (row, event) => {
  if (event.target.closest("a, button, input, label, summary, dialog") || !getSelection().isCollapsed) return;
  const link = row.querySelector("[data-row]");
  if (event.metaKey || event.ctrlKey) open(link.href);
  else link.click();
});

document.addEventListener("click", (event) => closeMenus(event.target));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  document.activeElement.closest("details.menu[open]")?.querySelector("summary").focus();
  closeMenus(null);
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm ?? event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// The server carries out a repeated form once. It cannot know a double click whose second half lands on the next page,
// nor give a session again whose answer the browser has dropped for a second post.
const REPEAT_MS = 2000;
const sentAt = new WeakMap();
onClick("form[method=post] button:not([type=button])", (_, event) => {
  if (event.detail > 1) event.preventDefault();
});
document.addEventListener("submit", (event) => {
  if (event.defaultPrevented || event.target.method !== "post") return;
  if (event.timeStamp - sentAt.get(event.target) < REPEAT_MS) event.preventDefault();
  else sentAt.set(event.target, event.timeStamp);
});

// Someone who comes back to a page and sends its form means it anew.
let returnedAt;
addEventListener("pageshow", ({ persisted }) => {
  if (persisted || performance.getEntriesByType("navigation")[0]?.type === "back_forward") returnedAt = Date.now();
  for (const form of document.forms) sentAt.delete(form);
});
document.addEventListener("formdata", ({ target, formData }) => {
  if (returnedAt && target.method === "post") formData.set("returned_at", returnedAt);
});
// This makes a reload fetch the page, where it would send the form again.
if (document.getElementById("shown-once")) history.replaceState(null, "", location.href);

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-submit]")) target.form.requestSubmit();
});

// On a phone these strips scroll sideways, and the current entry may start out of sight.
for (const current of document.querySelectorAll(":is(.nav, .tabs) [aria-current=page]")) {
  const strip = current.parentElement;
  strip.scrollLeft = current.offsetLeft - (strip.clientWidth - current.offsetWidth) / 2;
}
document.querySelector("[aria-invalid=true]")?.focus();
