// A game is many short replies, so the hands stay on the keyboard.
function focusNextMove() {
  document.getElementById("judgement")?.scrollIntoView({ block: "nearest" });
  document.querySelector("[data-focus]")?.focus({ preventScroll: Boolean(document.getElementById("judgement")) });
}

document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !event.target.matches("textarea")) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
document.addEventListener("htmx:afterSettle", focusNextMove);
focusNextMove();
