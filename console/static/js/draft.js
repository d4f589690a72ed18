// Says when a draft has changes that the server does not hold, and asks before they would be lost.
import { toast } from "./toast.js";

const form = document.getElementById("draft");
let edits = 0;
let sent = 0;
let answered = 0;
let discarding = false;
// The Export link, from a click that came before the last edit was saved until that edit has been answered.
let exporting = null;

const isSaved = () => answered === edits && !form.querySelector("[data-unsaved]");

function show() {
  document.getElementById("saving").hidden = answered === edits;
}

form.addEventListener("input", () => {
  edits += 1;
  discarding = false;
  show();
});
form.addEventListener("htmx:beforeSend", () => (sent = edits));
form.addEventListener("htmx:beforeOnLoad", ({ detail }) => {
  if (detail.xhr.status !== 200) return;
  answered = sent;
  // Only a form that was saved whole is sent on to its review.
  discarding = detail.xhr.getResponseHeader("HX-Redirect") !== null && answered === edits;
  show();
});
document.getElementById("export").addEventListener("click", (event) => {
  if (isSaved()) return;
  event.preventDefault();
  if (answered === edits) toast("Not exported, because some of this draft is not saved. Put that right first.");
  else exporting = event.currentTarget;
});
form.addEventListener("htmx:afterRequest", () => {
  if (answered !== edits) return;
  exporting?.click();
  exporting = null;
});
form.addEventListener("htmx:sendError", () => setTimeout(() => form.dispatchEvent(new Event("input")), 5000));

document.addEventListener("click", ({ target }) => (discarding = Boolean(target.closest("[data-discard]"))));
addEventListener("beforeunload", (event) => {
  if (!discarding && !isSaved()) event.preventDefault();
});
