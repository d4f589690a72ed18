// An element with data-live asks by itself, on a timer or as one types. htmx sends the requests.
import { toast } from "./toast.js";

const isLive = ({ detail }) => (detail.requestConfig?.elt ?? detail.elt).matches("[data-live]");

document.addEventListener("htmx:confirm", (event) => {
  if (isLive(event) && document.hidden) event.preventDefault();
});

document.addEventListener("htmx:beforeSwap", (event) => {
  const { status, responseText } = event.detail.xhr;
  if (!isLive(event) || status < 400 || status >= 500) return;
  event.preventDefault();
  // Removed from the team, or the thing is gone: the whole page says so better than a fragment can.
  if (status === 403 || status === 404) location.reload();
  else toast(responseText);
});

document.addEventListener("htmx:sendError", (event) =>
  toast(`The console cannot be reached${isLive(event) ? ", so this page may be out of date" : ""}.`),
);
document.addEventListener("htmx:responseError", ({ detail }) =>
  toast(`That did not work: the console answered ${detail.xhr.status} ${detail.xhr.statusText}.`),
);
