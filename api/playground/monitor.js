// Polls the server, and shows its models, its recent forwards and whether it takes the API key.
"use strict";
const COLUMNS = 120, POLL_MS = 250, RETRY_MS = 1000;
let forwards = [], polling = null, failing = false;

function draw() {
  const canvas = $("batch"), pen = canvas.getContext("2d"), colours = getComputedStyle(canvas);
  const width = canvas.width / COLUMNS;
  const height = canvas.height / Math.max(8, ...forwards.map(([, shares]) => shares.length));
  pen.clearRect(0, 0, canvas.width, canvas.height);
  forwards.forEach(([, shares, model], column) => {
    pen.globalAlpha = model === $("model").value ? 1 : 0.3;
    shares.sort((a, b) => a[0] - b[0]).forEach(([, known, uncommitted, prefilling], at) => {
      const kind = prefilling ? "prefill" : uncommitted ? "draft" : known > 1 ? "forced" : "sampled";
      pen.fillStyle = colours.getPropertyValue(`--${kind}`);
      pen.fillRect(column * width, canvas.height - (at + 1) * height, width - 2, height * 0.92);
    });
  });
}

function showKeyStatus(text, refused = false) {
  setText($("key-status"), text);
  $("key-status").classList.toggle("refused", refused);
  if (refused) $("key-label").hidden = false;
}

// The options are changed in place, so that an open menu stays open.
function showModels(models) {
  const menu = $("model"), chosen = menu.value;
  menu.length = models.length;
  models.forEach(([name, state, kind], at) => {
    const option = menu.options[at], chats = !kind || kind === "generation";
    setText(option, models.length > 1 ? `${name} (${chats ? state : `${kind}, ${state}`})` : name);
    Object.assign(option, { value: name, disabled: !chats });
  });
  const usable = [...menu.options].filter(option => !option.disabled).map(option => option.value);
  if (menu.value !== chosen || !usable.includes(chosen)) menu.value = usable.includes(chosen) ? chosen : usable[0] ?? models[0][0];
}

async function refresh(signal) {
  const { forwards: fresh, load, models } = await getJson(`playground/forwards?after=${forwards.at(-1)?.[0] ?? 0}`, signal);
  showModels(models);
  forwards = [...forwards, ...fresh].slice(-COLUMNS);
  const memory = `${(load.kv_bytes / 2 ** 20).toFixed(1)} MiB of KV`;
  setText($("load"), `${counted(load.forwards, "forward")}, ${counted(load.rows, "row")}, ${load.queued_rows} queued, ${memory}`);
  draw();
}

async function poll(signal) {
  if (signal.aborted) return;
  if (document.hidden) return setTimeout(poll, POLL_MS, signal);
  try {
    await refresh(signal);
    showKeyStatus(apiKey() && "The API key works.");
    if (failing) clearConnectionError();
    failing = false;
  } catch (error) {
    if (signal.aborted) return;
    failing = true;
    setText($("load"), error.message);
    // The server logs each refusal, so a refused key is tried again only after an edit or a message.
    if (error instanceof KeyError) return showKeyStatus(error.message, true);
    showKeyStatus(apiKey() && "The API key can't be checked until the server answers.");
  }
  setTimeout(poll, failing ? RETRY_MS : POLL_MS, signal);
}

// Drops any poll under way, whose answer may be about an earlier key.
function restartPolling(delay) {
  polling?.abort();
  polling = new AbortController();
  setTimeout(poll, delay, polling.signal);
}

$("key").oninput = () => {
  showKeyStatus("Checking the API key…");
  restartPolling(POLL_MS);
};
$("form").addEventListener("settled", () => restartPolling(0));
restartPolling(0);
