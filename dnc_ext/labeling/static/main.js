import { drawClasses } from "./classes.js";
import { onKey } from "./commands.js";
import { $ } from "./dom.js";
import { drawGrid, drawLarge } from "./grid.js";
import { drawMessage, drawPanels, drawWaiting } from "./panels.js";
import { onChange, state } from "./state.js";
import { watch } from "./sync.js";

const isReady = () => Boolean(state.session && !state.session.preparing);

onChange(() => {
  $("#waiting").hidden = isReady();
  $("#page").hidden = !isReady();
  drawMessage();
  if (isReady()) [drawGrid, drawLarge, drawClasses, drawPanels].forEach((draw) => draw());
  else if (state.session) drawWaiting();
});

addEventListener("keydown", (event) => isReady() && !state.offline && onKey(event));
// A clicked button takes no focus, or the next Enter would press it again.
addEventListener("mousedown", (event) => event.target.closest("#page button") && event.preventDefault());
addEventListener("beforeunload", (event) => state.saving && event.preventDefault());

watch();
