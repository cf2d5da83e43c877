// What the user can do, by key or by mouse.

import { counted } from "./dom.js";
import { LAYOUTS, changed, current, pageSize, say, state, targets } from "./state.js";
import { refresh, send } from "./sync.js";

// Moving about

function arrive(place, tiles = [], cursor = 0) {
  Object.assign(state, { place, tiles, cursor, coming: [], searching: null, loading: true });
  Object.assign(state, { done: new Set(), selected: new Set() });
  refresh();
}

export function show(view, of = null) {
  state.large = false;
  arrive({ view, of, earlier: [] });
}

export function forward() {
  if (!state.tiles.length) return;
  const { place, tiles } = state;
  const earlier = [...place.earlier, tiles.map(({ row }) => row)];
  arrive({ ...place, earlier, before: { place, tiles } });
}

export function back() {
  const { before } = state.place;
  if (before) arrive(before.place, before.tiles);
}

export function move(step, selecting = false) {
  const to = state.cursor + step;
  if (!state.tiles[to]) return;
  if (selecting) selectRange(to);
  state.cursor = to;
  changed();
}

export function selectRange(to) {
  const range = state.tiles.slice(Math.min(to, state.cursor), Math.max(to, state.cursor) + 1);
  for (const { row } of range) state.selected.add(row);
}

export function toggleSelected(tile = current()) {
  if (tile && !state.selected.delete(tile.row)) state.selected.add(tile.row);
  changed();
}

export function selectAll() {
  state.selected = new Set(open().map(({ row }) => row));
  changed();
}

export function enlarge(large, tile = current()) {
  state.cursor = Math.max(0, state.tiles.indexOf(tile));
  state.large = large && Boolean(tile);
  changed();
}

export function zoom(step) {
  if (!LAYOUTS[state.layout + step]) return;
  state.layout += step;
  state.tiles = state.tiles.slice(0, pageSize());
  state.cursor = Math.max(0, Math.min(state.cursor, state.tiles.length - 1));
  refresh();
}

/** The tiles that still wait for the user. Where images are new, a label elsewhere counts too. */
function open() {
  const isNew = ["next", "test"].includes(state.place.view) && !state.session.multi_label;
  const isSettled = (tile) => isNew && (tile.label || tile.skipped);
  return state.tiles.filter((tile) => !state.done.has(tile.row) && !isSettled(tile));
}

/** Goes on to the next tile that waits, or to the next page if none does. */
function advance(tiles) {
  for (const { row } of tiles) state.done.add(row);
  state.selected.clear();
  const waiting = open().map((tile) => state.tiles.indexOf(tile));
  if (!waiting.length) return forward();
  state.cursor = waiting.find((position) => position >= state.cursor) ?? waiting[0];
  changed();
}

// Editing

function edit(path, body, what) {
  if (body.added) state.session.classes.push({ name: body.added, labels: 0, tests: 0 });
  const { place, tiles, cursor } = state;
  const step = { what, place, tiles, cursor, done: new Set(state.done), change: send(path, body) };
  state.undos.push(step);
  state.redos = [];
  return step.change.then((change) => {
    if (change === null) state.undos = state.undos.filter((other) => other !== step);
    return change !== null;
  });
}

/** Shows each tile's new `label` or `skipped` at once, and takes it back if it is not saved. */
function mark(tiles, markOf, what, added = null) {
  if (!tiles.length && !added) return;
  const before = tiles.map((tile) => ({ ...tile }));
  const marks = tiles.map((tile) => ({ row: tile.row, skipped: false, ...markOf(tile) }));
  tiles.forEach((tile, n) => Object.assign(tile, marks[n], { guess: null, others: [] }));
  const { done } = state;
  const body = { marks, added, test: state.place.view === "test" };
  edit("mark", body, `${what} ${counted(tiles.length, "image")}`).then((isSaved) => {
    if (isSaved) return;
    tiles.forEach((tile, n) => (Object.assign(tile, before[n]), done.delete(tile.row)));
    changed();
  });
}

/** An answer to "this looks wrong" is final, so the image is not brought up again. */
const labeled = (label) => ({ label, skipped: state.place.view === "wrong" });

/** Gives the class `name`. With several labels an image, it switches that one on or off. */
export function label(name, tiles = targets(), isNew = false) {
  if (state.session.multi_label) {
    const shown = (tile) => tile.label ?? tile.guess ?? [];
    const all = tiles.every((tile) => shown(tile).includes(name));
    const rest = (tile) => shown(tile).filter((other) => other !== name);
    const toggled = (tile) => labeled(all ? rest(tile) : [...rest(tile), name]);
    mark(tiles, toggled, "labeling", isNew ? name : null);
  } else {
    mark(tiles, () => labeled([name]), "labeling", isNew ? name : null);
    if (tiles.length) advance(tiles);
  }
}

export function addClass(name) {
  edit("mark", { marks: [], added: name, test: false }, `adding ${name}`);
}

/** Takes the guesses as they are shown. A tile that has a label and no guess keeps its label. */
export function accept(tiles = targets()) {
  const guessed = tiles.filter((tile) => tile.guess);
  const settled = tiles.filter((tile) => tile.guess || tile.label);
  if (!settled.length) return say("There is no guess to accept: type a class, or press its digit.");
  mark(guessed, (tile) => labeled(tile.guess), "accepting");
  advance(settled);
}

export const acceptAll = () => accept(open());

export function skip(tiles = targets()) {
  if (!tiles.length) return;
  mark(tiles, (tile) => ({ label: tile.label, skipped: true }), "skipping");
  advance(tiles);
}

export function clear(tiles = targets()) {
  for (const { row } of tiles) state.done.delete(row);
  const marked = tiles.filter((tile) => tile.label || tile.skipped);
  mark(marked, () => ({ label: null }), "clearing");
}

/** With several labels an image, having none of the classes is a label too. */
export function labelAsNone(tiles = targets()) {
  if (!tiles.length) return;
  mark(tiles, () => labeled([]), "labeling");
  advance(tiles);
}

/** Merges if `to` is a class already, and removes the class if it is null. */
export async function rename(name, to) {
  const isSaved = await edit("rename", { name, to }, `${to ? "renaming" : "removing"} ${name}`);
  if (isSaved && state.place.of === name) to ? show(state.place.view, to) : show("next");
}

/** Takes back the last step of `from`, and returns to where it was made. */
async function revert(from, to, word) {
  const step = from.pop();
  if (!step) return say(`There is nothing to ${word.toLowerCase()}.`);
  const change = await step.change;
  if (change === null) return;
  const reverted = send("undo", { change });
  arrive(step.place, step.tiles, step.cursor);
  state.done = new Set(step.done);
  to.push({ ...step, change: reverted });
  if ((await reverted) !== null) say(`${word}: ${step.what}`);
}

export const undo = () => revert(state.undos, state.redos, "Undo");
export const redo = () => revert(state.redos, state.undos, "Redo");
