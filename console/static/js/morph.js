// hx-swap="morph": each element of the answer changes the one with its id in place.
// That way focus, scroll, selection and typed text outlive an update.

// Whether these are open is the reader's choice, not the server's.
const isReaders = (element, name) => name === "open" && element.matches("details, dialog");
const same = (a, b) => a.nodeName === b.nodeName && (a.id ?? "") === (b.id ?? "");

function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !isReaders(old, name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !isReaders(old, name)) old.setAttribute(name, value);
  }
}

function morphChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) {
    if (child.id && !wanted.has(child.id)) child.remove();
  }
  let cursor = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = findMatch(cursor, child);
    if (!match) {
      old.insertBefore(child, cursor);
      continue;
    }
    // Moving the match would blur it, so what stands before it moves behind it instead.
    const skipped = [];
    for (; cursor !== match; cursor = cursor.nextSibling) skipped.push(cursor);
    match.after(...skipped);
    cursor = match.nextSibling;
    morph(match, child);
  }
  while (cursor) {
    const extra = cursor;
    cursor = cursor.nextSibling;
    extra.remove();
  }
}

function findMatch(cursor, child) {
  if (child.nodeType !== Node.ELEMENT_NODE) return cursor && same(cursor, child) ? cursor : null;
  for (let node = cursor; node; node = node.nextSibling) {
    if (same(node, child)) return node;
  }
  return null;
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  copyAttributes(old, fresh);
  if (!fresh.hasAttribute("data-keep")) morphChildren(old, fresh);
}

htmx.defineExtension("morph", {
  handleSwap(style, target, fragment) {
    if (style !== "morph") return false;
    for (const fresh of [...fragment.children]) {
      const old = document.getElementById(fresh.id);
      if (!old) continue;
      morph(old, fresh);
      htmx.process(old);
    }
    return true;
  },
});
