// Building the page. Text enters it as text nodes: only markdown.js parses a string as HTML.

import { icon } from "./icons.js";

export const $ = (selector, within = document) => within.querySelector(selector);

/** Children that are false or missing are left out. */
export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** A button that only shows an icon. `onActions` hears of its clicks. */
export function iconButton(action, label) {
  const properties = { type: "button", className: "icon", name: action };
  return element("button", { ...properties, title: label, ariaLabel: label }, [icon(action)]);
}

/**
 * A click on a button calls the action of its name, with the nearest `data-id` around it.
 * Unless it is `repeatable`, a double click counts once: the next row may have moved under it.
 */
export function onActions(container, actions, repeatable = []) {
  container.addEventListener("click", ({ target, detail: clicks }) => {
    const button = target.closest("button[name]");
    if (clicks > 1 && !repeatable.includes(button?.name)) return;
    actions[button?.name]?.(button.closest("[data-id]")?.dataset.id, button);
  });
}

/** Leaves equal children in place, so that the focus, a selection or an open menu survives. */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** Makes these very nodes the children, and moves as few as it can. */
export function place(parent, children) {
  const wanted = new Set(children);
  for (const old of [...parent.children]) if (!wanted.has(old)) old.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Plain HTTP from another machine has no clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  button.replaceChildren(icon("done"));
  setTimeout(() => button.replaceChildren(icon(button.name)), 1500);
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const rate = (number) => (number > 0 && number < 100 ? number.toFixed(1) : count(number));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
