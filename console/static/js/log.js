// Follows a log while its end is in view. Scrolling up or selecting text pauses it, so nothing moves under the reader.

const terminal = document.getElementById("terminal");

function isPaused() {
  const selection = getSelection();
  const selecting = !selection.isCollapsed && terminal.contains(selection.anchorNode);
  return selecting || terminal.scrollHeight - terminal.scrollTop - terminal.clientHeight > 24;
}

function sayWhetherFollowing() {
  const words = isPaused() ? "Paused while you read" : "Following";
  const status = document.getElementById("following");
  const text = terminal.querySelector("[hx-get]") ? words : "";
  if (status.textContent !== text) status.textContent = text;
}

function holdWhilePaused(event) {
  if (isPaused()) event.preventDefault();
}

function showEnd() {
  terminal.scrollTop = terminal.scrollHeight;
  sayWhetherFollowing();
}

if (terminal) {
  if ("atEnd" in terminal.dataset) terminal.scrollTop = terminal.scrollHeight;
  terminal.querySelector(".current")?.scrollIntoView({ block: "nearest" });
  sayWhetherFollowing();
  terminal.addEventListener("scroll", sayWhetherFollowing);
  document.addEventListener("selectionchange", sayWhetherFollowing);
  terminal.addEventListener("htmx:beforeRequest", holdWhilePaused);
  terminal.addEventListener("htmx:beforeSwap", holdWhilePaused);
  terminal.addEventListener("htmx:afterSwap", showEnd);
}
