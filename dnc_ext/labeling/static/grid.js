// The page of images, the strip of those that come next, and the large view.

import * as actions from "./actions.js";
import { $, draw, h, percent } from "./dom.js";
import { LAYOUTS, changed, classNames, coloured, current, keyOf, state } from "./state.js";

const COMING = 8;

const picture = (row, size) =>
  h("img", { src: `pictures/${row}/${size}`, alt: "", draggable: false, fetchPriority: "low" });

// A tile's facts are replaced by each answer of the server, so handlers look it up when they run.
const tileAt = (row) => state.tiles.find((tile) => tile.row === row);

const chanceOf = (tile, name) => tile.chances.find(([own]) => own === name)?.[1];

function chip(kind, tile, name, onclick) {
  const chance = kind !== "label" && chanceOf(tile, name);
  const key = kind !== "label" && keyOf(name);
  const parts = [key && h("kbd", {}, key), h("bdi", {}, name)];
  parts.push(chance && h("small", {}, percent(chance)));
  return coloured(h(`button.chip.${kind}`, { title: name, tabIndex: -1, onclick }, parts), name);
}

const giving = ({ row }, name) => () => actions.label(name, [tileAt(row)]);

/** The label, solid, and the guess, dashed. A click on a guess accepts it. */
function answers(tile) {
  const accept = () => actions.accept([tileAt(tile.row)]);
  const none = (kind, onclick) =>
    h(`button.chip.none.${kind}`, { tabIndex: -1, onclick }, "none of the classes");
  const chips = (kind, names, onclick) =>
    names?.length === 0 ? [none(kind, onclick)] : (names ?? []).map((n) => chip(kind, tile, n, onclick));
  return [
    chips("label", tile.label, null),
    chips("guess", tile.guess, accept),
    tile.skipped && !tile.label && h("span.chip.none", {}, "skipped"),
  ].flat();
}

const others = (tile, names) => names.map((name) => chip("other", tile, name, giving(tile, name)));

/** Those that are worth covering a part of the image for. */
const runnersUp = (tile) =>
  tile.others.filter((name) => chanceOf(tile, name) >= 0.05).slice(0, 2);

function tools(row) {
  const tool = (text, onclick) => h("button", { tabIndex: -1, onclick }, text);
  return [
    tool(state.large ? "Close" : "Open", () => actions.enlarge(!state.large, tileAt(row))),
    tool("Similar", () => actions.show("similar", row)),
    tileAt(row).label
      ? tool("Clear", () => actions.clear([tileAt(row)]))
      : tool("Skip", () => actions.skip([tileAt(row)])),
  ];
}

function newFigure({ row, name }) {
  const image = Object.assign(picture(row, "small"), { alt: name, title: name });
  image.onclick = ({ shiftKey }) => {
    const position = state.tiles.indexOf(tileAt(row));
    shiftKey ? actions.selectRange(position) : actions.toggleSelected(tileAt(row));
    state.cursor = position;
    changed();
  };
  image.ondblclick = () => actions.enlarge(true, tileAt(row));
  const figure = h("figure", {}, image, h("div.over"), h("figcaption"));
  figure.dataset.row = row;
  return figure;
}

function drawFigure(figure, tile, position) {
  const facts = [tile, classNames(), state.large];
  draw(figure.querySelector("figcaption"), facts, () => answers(tile));
  draw(figure.querySelector(".over"), facts, () => [
    h("div.tools", {}, tools(tile.row)),
    tile.note && h("span.note", {}, tile.note),
    h("div.others", {}, others(tile, runnersUp(tile))),
  ]);
  // A guess that changes under the user's eyes must be seen to.
  const guess = tile.guess ? JSON.stringify(tile.guess) : "";
  if (guess && figure.dataset.guess && guess !== figure.dataset.guess) {
    figure.querySelector("figcaption").animate({ background: ["#6b5a1e", "transparent"] }, 1500);
  }
  figure.dataset.guess = guess;
  figure.ariaCurrent = position === state.cursor;
  figure.classList.toggle("selected", state.selected.has(tile.row));
  figure.classList.toggle("done", state.done.has(tile.row));
}

/** Keeps the children whose rows stay, so that their pictures do not flicker. */
function fill(parent, tiles, create) {
  const kept = new Map([...parent.children].map((child) => [Number(child.dataset.row), child]));
  const children = tiles.map((tile) => kept.get(tile.row) ?? create(tile));
  const isSame = kept.size === children.length && children.every((c, n) => c === parent.children[n]);
  if (!isSame) parent.replaceChildren(...children);
  return children;
}

export function drawGrid() {
  const grid = $("#grid");
  grid.style.setProperty("--columns", LAYOUTS[state.layout][0]);
  grid.style.setProperty("--rows", LAYOUTS[state.layout][1]);
  grid.ariaBusy = state.loading;
  fill(grid, state.tiles, newFigure).forEach((figure, n) => drawFigure(figure, state.tiles[n], n));
  fill($("#coming"), state.coming.slice(0, COMING), ({ row }) => {
    const image = picture(row, "small");
    image.dataset.row = row;
    return image;
  });
}

const large = { frame: h("div.frame"), details: h("div.details") };

export function drawLarge() {
  const tile = state.large && current();
  $("#large").hidden = !tile;
  if (!tile) return;
  if (!$("#large").children.length) $("#large").append(large.frame, large.details);
  draw(large.frame, tile.row, () => [Object.assign(picture(tile.row, "large"), { alt: tile.name })]);
  draw(large.details, [tile, classNames()], () => [
    h("h2", {}, h("bdi", {}, tile.name)),
    tile.note && h("p", {}, tile.note),
    h("div.chips", {}, answers(tile), others(tile, tile.others)),
    h("div.tools", {}, tools(tile.row)),
  ]);
}
