// Talking to the server. Edits go one by one in their order, and never wait for a classifier.

import { changed, pageSize, say, state } from "./state.js";

const POLL_MS = 1000;

async function ask(path, body) {
  const headers = { "Content-Type": "application/json" };
  let response;
  try {
    response = await fetch(path, body && { method: "POST", headers, body: JSON.stringify(body) });
  } catch {}
  // A later sitting on the same port has another token.
  state.offline = !response || response.status === 403;
  if (state.offline) throw new Error("dnc label has stopped");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

let edits = Promise.resolve();
let wishes = 0; // an answer to an earlier wish is out of date

/** Resolves to the change's number, by which it is undone, or to null if it was refused. */
export function send(path, body) {
  state.saving++;
  const sent = edits
    .then(() => ask(path, body))
    .then(
      ({ change, session }) => {
        if (state.saving === 1) state.session = session; // or a class that is on its way would go
        return change;
      },
      (error) => (say(`Not saved: ${error.message}`, true), null),
    )
    .finally(() => state.saving--);
  edits = sent;
  refresh();
  return sent;
}

/** Calls during a run of `work` make one more run, however many they are. */
function coalesced(work) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    while (again) {
      again = false;
      await work().catch((error) => state.offline || say(error.message, true));
      changed();
    }
    running = false;
  };
}

const fetchEstimate = coalesced(async () => (state.estimate = await ask("estimate")));

const fetchView = coalesced(async () => {
  const wish = wishes;
  await edits;
  const { view, of, earlier } = state.place;
  const shown = state.tiles.slice(0, pageSize()).map(({ row }) => row);
  const found = await ask("view", { view, of, shown, seen: earlier.flat(), count: pageSize() });
  if (wish !== wishes) return;
  // The search has ended. Its near copies belong beside their sets, so the view starts again.
  if (state.searching && !found.searching && !state.done.size && !state.selected.size && !earlier.length) {
    Object.assign(state, { tiles: [], cursor: 0, searching: null, loading: true });
    return refresh();
  }
  // Otherwise tiles never move under the user's hand. Only free places are filled.
  const added = found.coming.splice(0, pageSize() - shown.length);
  const { session, coming, left, searching } = found;
  Object.assign(state, { session, coming, searching, left: left - added.length, loading: false });
  state.tiles = [...found.tiles, ...added];
  state.cursor = Math.max(0, Math.min(state.cursor, state.tiles.length - 1));
  if (added.length && state.left) refresh();
  if (state.estimate?.revision !== session.revision) fetchEstimate();
});

export function refresh() {
  wishes++;
  changed();
  fetchView();
}

/** Follows the preparation, other tabs, and edits of the table by other programs. */
export async function watch() {
  const found = await ask("session").catch((error) => {
    if (!state.offline) say(error.message, true);
  });
  if (found && !state.saving) {
    const isNews = found.revision !== state.session?.revision;
    if (found.preparing || !state.session || state.session.preparing) state.session = found;
    if (!found.preparing && (isNews || state.searching)) refresh();
  }
  changed();
  setTimeout(watch, state.session?.preparing ? POLL_MS / 4 : POLL_MS);
}
