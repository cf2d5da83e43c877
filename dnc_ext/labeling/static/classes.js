// The list of classes, the field that finds or adds one, and the dialog that renames one.

import * as actions from "./actions.js";
import { $, counted, draw, folded, h, matching, number } from "./dom.js";
import { changed, classNames, coloured, current, keyOf, state } from "./state.js";

const finder = $("#finder");
let highlighted = 0;

/** The classes that fit what is typed, and then a new one of that name. */
function offers() {
  const typed = finder.value.trim().replace(/\s+/g, " ").normalize("NFC");
  if (!typed) return state.session.classes;
  const found = matching(state.session.classes, typed, ({ name }) => name);
  const exact = found.filter(({ name }) => name === typed);
  // Case tells short names apart, as A and a.
  const isKnown = exact.length || (typed.length > 2 && folded(found[0]?.name ?? "") === folded(typed));
  return [...new Set([...exact, ...found]), ...(isKnown ? [] : [{ name: typed, isNew: true }])];
}

function closeFinder() {
  finder.value = "";
  finder.blur();
  changed();
}

function take({ name, isNew }, withoutImage = false) {
  closeFinder();
  if (!withoutImage) actions.label(name, undefined, isNew);
  else if (isNew) actions.addClass(name);
}

export const focusFinder = () => finder.focus();

finder.oninput = () => ((highlighted = 0), changed());
finder.onkeydown = (event) => {
  if (event.isComposing) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    highlighted = Math.max(0, Math.min(highlighted + step, offers().length - 1));
    changed();
    $("#classes .highlighted")?.scrollIntoView({ block: "nearest" });
  } else if (event.key === "Enter" && finder.value.trim()) {
    take(offers()[Math.min(highlighted, offers().length - 1)], event.shiftKey);
  } else if (event.key === "Escape" || event.key === "Enter") {
    closeFinder();
  } else {
    return;
  }
  event.preventDefault();
};

function newItem(offer) {
  const give = h("button.give", { onclick: () => take(offer) }, h("kbd", {}, "+"), h("bdi", {}, offer.name));
  const title = "Add the class without labeling an image (Shift+Enter)";
  return h("li.new", {}, give, h("button", { title, onclick: () => take(offer, true) }, "only add"));
}

function item(offer) {
  const { name, labels } = offer;
  const key = h("kbd", {}, keyOf(name) ?? "");
  const showing = { title: `Show ${name}`, onclick: () => actions.show("class", name) };
  const parts = [
    h("button.give", { title: name, onclick: () => take(offer) }, key, h("bdi", {}, name)),
    h("button.rename", { title: `Rename or merge ${name}`, onclick: () => askName(name) }, "edit"),
    h("button.count", showing, `${number(labels)} ›`),
  ];
  return coloured(h("li", {}, parts), name);
}

export function drawClasses() {
  const found = offers();
  const list = $("#classes");
  const first = "No class yet. Type the name of what the marked image shows, and press Enter.";
  draw(list, [found, classNames()], () =>
    found.length ? found.map((own) => (own.isNew ? newItem : item)(own)) : [h("li.first", {}, first)],
  );
  const own = state.session.multi_label ? (current()?.label ?? current()?.guess ?? []) : [];
  found.forEach(({ name }, n) => {
    list.children[n].classList.toggle("highlighted", Boolean(finder.value) && n === highlighted);
    list.children[n].classList.toggle("on", own.includes(name));
  });
}

export function askName(name) {
  const dialog = $("#renaming");
  const input = dialog.querySelector("input");
  const { labels, tests } = state.session.classes.find((own) => own.name === name);
  const typed = () => input.value.trim();
  const other = () => classNames().find((own) => own !== name && own === typed());
  dialog.querySelector("h2").replaceChildren(h("bdi", {}, name), `: ${counted(labels, "label")}`);
  dialog.querySelector("[value=remove]").hidden = labels + tests > 0;
  input.value = name;
  input.oninput = () => (dialog.querySelector(".primary").textContent = other() ? "Merge" : "Rename");
  input.oninput();
  dialog.querySelector("form").onsubmit = ({ submitter: { value } }) => {
    if (value === "remove") actions.rename(name, null);
    if (value === "rename" && typed() !== name) actions.rename(name, typed());
  };
  dialog.showModal();
  input.select();
}
