// Building elements. Strings only ever become text nodes, so no name can become markup.

export const $ = (selector) => document.querySelector(selector);

/** h("button.chip", {onclick}, "text", child). A child that is false or null is left out. */
export function h(kind, properties, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const drawn = new WeakMap();

/** Rebuilds `element` only if `facts` changed: a button that is replaced loses its click. */
export function draw(element, facts, children) {
  const key = JSON.stringify(facts);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  element.replaceChildren(...children().flat().filter(Boolean));
}

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;

export const folded = (text) => text.normalize("NFC").toLowerCase().replace(/[\s_-]+/g, "");

/** The `items` whose text has what was `typed`: equal ones first, then those that start with it. */
export function matching(items, typed, textOf) {
  const wanted = folded(typed);
  const rank = (text) => (text === wanted ? 0 : text.startsWith(wanted) ? 1 : 2);
  return items
    .map((item) => ({ item, text: folded(textOf(item)) }))
    .filter(({ text }) => text.includes(wanted))
    .sort((a, b) => rank(a.text) - rank(b.text))
    .map(({ item }) => item);
}
