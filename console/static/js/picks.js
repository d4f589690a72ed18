// The runs that are picked in the list outlast its searches, filters and pages, until one leaves the list.
const KEY = "picked runs";
const forget = () => sessionStorage.removeItem(KEY);

function restore() {
  if (!document.querySelector("[data-picks]")) return forget();
  const picked = new Set(JSON.parse(sessionStorage.getItem(KEY)));
  for (const box of document.querySelectorAll("#picks tr [name=run]")) box.checked = picked.delete(box.value);
  const elsewhere = [...picked].map((value) =>
    Object.assign(document.createElement("input"), { type: "checkbox", name: "run", value, checked: true }),
  );
  document.getElementById("picked-elsewhere")?.replaceChildren(...elsewhere);
}

const inPicks = (handle) => (event) => event.target.closest("form#picks") && handle(event);
const remember = ({ target }) => sessionStorage.setItem(KEY, JSON.stringify(new FormData(target.form).getAll("run")));
document.addEventListener("change", inPicks(remember));
document.addEventListener("reset", inPicks(forget));
document.addEventListener("htmx:beforeRequest", inPicks(forget));
document.addEventListener("htmx:afterSwap", restore);
restore();
// Going back may bring the page as it was, ticks and all.
addEventListener("pageshow", () => {
  const target = document.querySelector("form#picks :checked");
  if (target) remember({ target });
});
