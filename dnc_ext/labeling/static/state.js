// What this tab knows. The server owns the labels; the tab owns where its user is.

export const LAYOUTS = [[4, 2], [6, 3], [8, 4], [10, 5]]; // columns and rows

export const state = {
  session: null, // the server's summary: classes, counts and revision
  estimate: null,
  place: { view: "next", of: null, earlier: [] }, // `earlier` has the rows of each page turned
  tiles: [],
  coming: [], // the next page, as it stands now
  left: 0,
  searching: null,
  loading: true,
  done: new Set(), // the rows of this page that the user has dealt with
  selected: new Set(),
  cursor: 0,
  large: false,
  layout: 1,
  saving: 0,
  offline: false,
  message: null,
  undos: [],
  redos: [],
};

export const pageSize = () => LAYOUTS[state.layout][0] * LAYOUTS[state.layout][1];
export const current = () => state.tiles[state.cursor];
export const classNames = () => state.session.classes.map(({ name }) => name);

/** The tiles that a command applies to: the selected ones, or else the one under the cursor. */
export function targets() {
  const selected = state.tiles.filter(({ row }) => state.selected.has(row));
  return selected.length && !state.large ? selected : [current()].filter(Boolean);
}

/** The digit of a class, if it is among the first ten. */
export function keyOf(name) {
  const position = classNames().indexOf(name);
  return position >= 0 && position < 10 ? String((position + 1) % 10) : null;
}

/** Gives `element` its class's colour. Steps of the golden angle keep neighbours apart. */
export function coloured(element, name) {
  element.style.setProperty("--hue", 150 + 137.5 * classNames().indexOf(name));
  return element;
}

const listeners = [];
export const onChange = (...added) => listeners.push(...added);
export const changed = () => listeners.forEach((listener) => listener());

let fading;

export function say(text, isError = false) {
  state.message = { text, isError };
  clearTimeout(fading);
  fading = setTimeout(() => ((state.message = null), changed()), isError ? 10000 : 2500);
  changed();
}
