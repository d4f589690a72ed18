// An element with an id and data-live="URL" is refreshed from that URL until an answer comes without the attribute.
// An answer with a Heldout-Seen header offers cheap updates: see console/web/runs/news.py.
// A form with data-search="ID" refreshes that element, and the address, as one types.
import { morph } from "./morph.js";
import { toast } from "./toast.js";

const QUICK_WAIT = 900;
// A quick wait counts from the start of the last poll, so that a slow answer does not delay the news behind it too.
const SHORTEST_REST = 200;
const SHORTEST_WAIT = 2000;
const LONGEST_WAIT = 5000;
// The console may share its cores with a job. Resting this many times as long as it worked takes 1% of one.
const REST = 100;
let wait = QUICK_WAIT;

function waitAfter({ ok, headers }, took) {
  if (ok && headers.has("Heldout-Seen")) return Math.max(QUICK_WAIT - took, SHORTEST_REST);
  const worked = Number(headers.get("Server-Timing")?.split("dur=")[1] ?? 0);
  return Math.min(Math.max(worked * REST, SHORTEST_WAIT), LONGEST_WAIT);
}

export async function fetchFragment(url, target, seen) {
  const headers = { "HX-Request": "true", "HX-Target": target, ...(seen && { "Heldout-Seen": seen }) };
  const began = performance.now();
  const response = await fetch(url, { headers, cache: "no-store" });
  wait = waitAfter(response, performance.now() - began);
  // Signed out, or moved to another team: the whole page says so better than a fragment can.
  if (response.redirected || response.headers.has("HX-Redirect") || [401, 403, 404].includes(response.status)) {
    location.reload();
  }
  if (!response.ok) throw new Error(response.status < 500 ? await response.text() : "");
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  return { content: template.content, seen: response.headers.get("Heldout-Seen") };
}

// The next call waits for the last, and a hidden tab makes none.
export async function poll(refresh) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, wait));
    try {
      if (!document.hidden) await refresh();
    } catch {
      wait = SHORTEST_WAIT;
      toast("The console cannot be reached, so this page may be out of date. Trying again.");
    }
  }
}

// Each element's latest request, so that a slow answer never undoes a newer one.
const latest = new WeakMap();
// What the server says that each element shows.
const shown = new WeakMap();

async function refreshElement(element, url) {
  const request = fetchFragment(url, element.id, shown.get(element));
  latest.set(element, request);
  const { content, seen } = await request;
  if (!element.isConnected || latest.get(element) !== request) return;
  shown.set(element, seen);
  if (!content.childElementCount) return;
  const whole = content.getElementById(element.id);
  for (const fresh of whole ? [whole] : [...content.children]) {
    const old = document.getElementById(fresh.id);
    if (old) morph(old, fresh);
  }
  htmx.process(element);
  document.dispatchEvent(new Event("live:updated"));
}

// What a form needs only to be posted stays out of the address.
const POSTED_ONLY = ["csrfmiddlewaretoken", "acting_team"];

function search(form) {
  const fields = [...new FormData(form)].filter(([name, value]) => !POSTED_ONLY.includes(name) && (value || name !== "q"));
  const query = new URLSearchParams(fields);
  const url = `${location.pathname}?${query}`.replace(/\?$/, "");
  const element = document.getElementById(form.dataset.search);
  if (element.dataset.live) element.dataset.live = url;
  shown.delete(element);
  history.replaceState(null, "", url);
  refreshElement(element, url).catch(({ message }) => toast(message || "The search did not work."));
}

let typing;
document.addEventListener("input", ({ target: { form } }) => {
  if (!form?.dataset.search) return;
  clearTimeout(typing);
  typing = setTimeout(search, 200, form);
});

poll(() => Promise.all([...document.querySelectorAll("[data-live]")].map((each) => refreshElement(each, each.dataset.live))));
