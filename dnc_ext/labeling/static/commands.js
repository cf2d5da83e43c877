// Every command with its keys, and the list that finds one by name.
// No letter is a command, so that typing a class's name always labels.

import * as actions from "./actions.js";
import { askName, focusFinder } from "./classes.js";
import { $, h, matching } from "./dom.js";
import { VIEWS } from "./panels.js";
import { LAYOUTS, changed, classNames, current, state } from "./state.js";

function escape() {
  if (state.large) return actions.enlarge(false);
  state.selected.clear();
  changed();
}

function renameCurrent() {
  const name = typeof state.place.of === "string" ? state.place.of : (current()?.label ?? current()?.guess)?.[0];
  if (name) askName(name);
}

// Each has its title, its keys, and what it does.
const COMMANDS = {
  find: ["Label by name, or add a class", ["a to z"], focusFinder],
  accept: ["Accept the guess, or those of the selection", ["Enter"], () => actions.accept()],
  acceptAll: ["Accept all guesses on the page", ["Shift+Enter"], actions.acceptAll],
  skip: ["Skip", ["."], () => actions.skip()],
  clear: ["Clear the label", ["Delete", "Backspace"], () => actions.clear()],
  none: ["Label as none of the classes", ["Ctrl+Enter"], () => actions.labelAsNone()],
  undo: ["Undo", ["Ctrl+Z"], actions.undo],
  redo: ["Redo", ["Ctrl+Shift+Z", "Ctrl+Y"], actions.redo],
  large: ["Open large, or close", ["Space"], () => actions.enlarge(!state.large)],
  similar: ["Show images like this one", ["="], () => current() && actions.show("similar", current().row)],
  select: ["Select, or unselect; Shift and an arrow select too", [","], () => actions.toggleSelected()],
  selectAll: ["Select all that wait", ["Ctrl+A"], actions.selectAll],
  escape: ["Select none", ["Escape"], escape],
  forward: ["Next page", ["]", "PageDown"], () => state.left && actions.forward()],
  back: ["Previous page", ["[", "PageUp"], actions.back],
  larger: ["Larger images", ["+"], () => actions.zoom(-1)],
  smaller: ["More images", ["-"], () => actions.zoom(1)],
  rename: ["Rename or merge this image's class", ["F2"], renameCurrent],
  commands: ["All commands", ["/", "?"], openList],
};

const available = () =>
  Object.entries(COMMANDS)
    .filter(([name]) => name !== "none" || state.session.multi_label)
    .map(([, command]) => command);

const dialog = $("#commands");
const input = dialog.querySelector("input");
let highlighted = 0;

function listed() {
  const views = Object.entries(VIEWS).filter(([, [title]]) => title);
  const all = [
    ...available().filter(([, , run]) => run !== openList),
    ...views.map(([name, [title]]) => [`View: ${title}`, [], () => actions.show(name)]),
    ...classNames().flatMap((name) => [
      [`Show class ${name}`, [], () => actions.show("class", name)],
      [`Show labels of ${name}`, [], () => actions.show("labeled", name)],
      [`Rename or merge ${name}`, [], () => askName(name)],
    ]),
  ];
  return matching(all, input.value, ([title]) => title);
}

function runListed([, , run]) {
  dialog.close();
  run();
}

function drawList() {
  const items = listed().map((command, n) => {
    const parts = [h("bdi", {}, command[0]), ...command[1].map((key) => h("kbd", {}, key))];
    return h(n === highlighted ? "li.highlighted" : "li", { onclick: () => runListed(command) }, parts);
  });
  dialog.querySelector("ul").replaceChildren(...items);
  items[highlighted]?.scrollIntoView({ block: "nearest" });
}

function openList() {
  input.value = "";
  dialog.showModal();
  input.oninput();
}

dialog.onclick = ({ target }) => target === dialog && dialog.close();
input.oninput = () => ((highlighted = 0), drawList());
input.onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.isComposing || (!step && event.key !== "Enter")) return;
  event.preventDefault();
  if (step) {
    highlighted = Math.max(0, Math.min(highlighted + step, listed().length - 1));
    drawList();
  } else if (listed()[highlighted]) {
    runListed(listed()[highlighted]);
  }
};

/** As in `COMMANDS`. A sign such as / needs Shift or AltGr on some keyboards, so those do not count. */
function chordOf(event) {
  const key = event.key === " " ? "Space" : event.key;
  const control = (event.ctrlKey && !event.altKey) || event.metaKey;
  if (key.length === 1 && !control) return key;
  const name = key.length === 1 ? key.toUpperCase() : key;
  return [control && "Ctrl", event.altKey && "Alt", event.shiftKey && "Shift", name].filter(Boolean).join("+");
}

export function onKey(event) {
  const { target } = event;
  if (event.defaultPrevented || target === $("#finder") || $("dialog[open]")) return;
  const chord = chordOf(event);
  if (target.closest("#page button") && ["Enter", "Space"].includes(chord)) return;
  if (/^\p{L}$/u.test(chord)) return event.altKey || focusFinder(); // where the letter then lands
  const [columns] = LAYOUTS[state.layout];
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  const step = steps[chord.replace(/^Shift\+/, "")];
  const name = /^\d$/.test(chord) && classNames()[(Number(chord) + 9) % 10];
  const command = available().find(([, keys]) => keys.includes(chord));
  if (!step && !name && !command) return;
  event.preventDefault();
  target.blur();
  if (step) actions.move(step, event.shiftKey);
  else if (event.repeat) return; // a key that is held would label images unseen
  else if (name) actions.label(name);
  else command[2]();
}

for (const button of document.querySelectorAll("[data-command]")) {
  button.onclick = () => COMMANDS[button.dataset.command][2]();
}
