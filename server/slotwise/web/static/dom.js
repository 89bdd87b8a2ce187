// All text enters the page as text nodes. No string is ever parsed as HTML.

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

/** Leaves equal children in place, so that a selection survives while a reply grows. */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const rate = (number) => (number > 0 && number < 100 ? number.toFixed(1) : count(number));
