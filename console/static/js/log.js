// Follows a log while its end is in view. Scrolling up or selecting text pauses it, so nothing moves under the reader.
import { fetchFragment, poll } from "./live.js";

const terminal = document.getElementById("terminal");
const openRows = () => document.getElementById("open-rows");

function isPaused() {
  const selection = getSelection();
  const selecting = !selection.isCollapsed && terminal.contains(selection.anchorNode);
  return selecting || terminal.scrollHeight - terminal.scrollTop - terminal.clientHeight > 24;
}

function sayWhetherFollowing() {
  const words = isPaused() ? "Paused while you read" : "Following";
  const status = document.getElementById("following");
  const text = openRows().dataset.follow ? words : "";
  if (status.textContent !== text) status.textContent = text;
}

async function follow() {
  const url = openRows().dataset.follow;
  if (!url || isPaused()) return;
  const { content: rows } = await fetchFragment(url, "terminal");
  if (!rows.childElementCount || isPaused()) return;
  if (rows.querySelector("[data-continues]")) openRows().replaceWith(rows);
  else terminal.replaceChildren(rows);
  terminal.scrollTop = terminal.scrollHeight;
  sayWhetherFollowing();
}

if (terminal) {
  if ("atEnd" in terminal.dataset) terminal.scrollTop = terminal.scrollHeight;
  terminal.querySelector(".current")?.scrollIntoView({ block: "nearest" });
  sayWhetherFollowing();
  terminal.addEventListener("scroll", sayWhetherFollowing);
  document.addEventListener("selectionchange", sayWhetherFollowing);
  poll(follow);
}
