// What surrounds the images: the views, the estimate, the footer and the messages.

import * as actions from "./actions.js";
import { $, counted, draw, h, number } from "./dom.js";
import { state } from "./state.js";

// Each view's title, what it shows, and what it says if it has nothing to show.
export const VIEWS = {
  next: ["To label", "The images whose labels would teach the most.", "No image is left to label."],
  labeled: ["Labeled", "Your labels, the latest first.", "No more labels."],
  wrong: [
    "Looks wrong",
    "The other labels suggest another class. Accept the guess, or skip to keep your label.",
    "No more labels look wrong.",
  ],
  duplicates: [
    "Duplicates",
    "Copies and near copies, those whose labels disagree first.",
    "No more duplicates.",
  ],
  test: [
    "Fair test",
    "A random sample, without guesses. These labels only measure, so label the hard ones too.",
    "No image is left to test.",
  ],
  skipped: ["Skipped", "The images that you skipped.", "No more skipped images."],
  class: [null, "Labeled or guessed as this class, the most doubtful first.", "No more images."],
  similar: [null, "The images most like the first one.", "No more images."],
};

function drawViews() {
  const { view, of } = state.place;
  const { labeled, tests, skipped } = state.session;
  const counts = { labeled, test: tests, skipped, wrong: state.estimate?.wrong };
  const own = view === "similar" ? "Similar images" : of;
  const tab = (title, isOpen, count, onclick) =>
    h("button", { ariaCurrent: isOpen, onclick }, h("bdi", {}, title), count && h("small", {}, number(count)));
  draw($("#views"), [view, of, counts], () => [
    Object.entries(VIEWS)
      .filter(([, [title]]) => title)
      .map(([name, [title]]) => tab(title, name === view && !own, counts[name], () => actions.show(name))),
    own && tab(own, true, 0, () => actions.show(view, of)),
  ]);
  const choice = (name, text) =>
    h("button", { ariaCurrent: name === view, onclick: () => actions.show(name, of) }, text);
  draw($("#choices"), [view, of], () =>
    typeof of === "string" ? [choice("class", "With guesses"), choice("labeled", "Labeled only")] : [],
  );
}

function drawEstimate() {
  const { estimate } = state;
  draw($("#estimate"), estimate, () => {
    if (!estimate?.rate) return [h("p", {}, estimate?.verdict ?? "")];
    const { value, low, high } = estimate.rounded;
    const bar = h("div.interval", {}, h("i"), h("b"));
    for (const [name, end] of Object.entries(estimate.rate)) bar.style.setProperty(`--${name}`, `${end}%`);
    const how = estimate.is_test
      ? `on the fair test of ${counted(estimate.tested, "image")}`
      : `on ${counted(estimate.tested, "label")}, held out in turn`;
    return [
      h("h2", {}, h("strong", {}, `${value}%`), `likely ${low} to ${high}%`),
      bar,
      h("p.how", {}, `${estimate.measure} ${how}`),
      h("p", {}, estimate.verdict),
    ];
  });
}

function drawFooter() {
  const { tiles, selected, left, place, searching, loading, undos, session, saving } = state;
  const [, usual, empty] = VIEWS[place.view];
  const isOfClass = place.view === "labeled" && place.of;
  const hint = isOfClass ? "Labeled as this class, the most doubtful first." : usual;
  const search = searching && `Looking for near copies: ${searching}`;
  const how = session.multi_label
    ? " A digit or a name switches a class on or off, and Enter goes on."
    : " Press a digit, type a name, or click a guess. A click on an image selects it.";
  $("#hint").textContent = search || hint + (place.view === "next" ? how : "");
  $("#empty").textContent = search || empty;
  $("#empty").hidden = loading || tiles.length > 0;
  $("#selected").textContent = selected.size ? `${selected.size} selected` : "";
  $("#left").textContent = left && !loading ? `Next of ${number(left)}` : "";
  $("#saved").textContent = saving ? "Saving…" : `Saved in ${session.table}`;
  const enabled = {
    undo: undos.length,
    accept: tiles.some((tile) => tile.guess || tile.label),
    acceptAll: tiles.some((tile) => tile.guess),
    skip: tiles.length,
    back: place.before,
    forward: left && tiles.length,
  };
  for (const [command, is] of Object.entries(enabled)) $(`[data-command=${command}]`).disabled = !is;
}

export function drawPanels() {
  document.title = `${state.session.table} · dnc label`;
  drawViews();
  drawEstimate();
  drawFooter();
}

export function drawWaiting() {
  const { title, done, total } = state.session.preparing;
  $("#stage").textContent = title;
  if (total) Object.assign($("#progress"), { max: total, value: done });
  else $("#progress").removeAttribute("value");
  $("#steps").textContent = total ? `${number(done)} of ${number(total)}` : "";
}

export function drawMessage() {
  const stopped =
    "dnc label has stopped, so nothing more is saved. Your labels are in the table. " +
    "Run the command again, and open the address that it prints.";
  const message = state.offline ? { text: stopped, isError: true } : state.message;
  $("#message").hidden = !message;
  $("#message").textContent = message?.text ?? "";
  $("#message").classList.toggle("error", Boolean(message?.isError));
  document.body.classList.toggle("offline", state.offline);
}
