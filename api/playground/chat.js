// The conversation: sends a message, and shows the reply as it streams.
"use strict";
let messages = [], running = null, shownError = null, followFrame = null;

function showError(error) {
  shownError = error;
  setText($("error"), error?.message ?? "");
}

// Called when the server answers again, which settles errors of these two kinds.
function clearConnectionError() {
  if (shownError instanceof UnavailableError || shownError instanceof KeyError) showError(null);
}

function requestBody(turns) {
  const body = JSON.stringify({
    model: $("model").value || undefined, messages: turns, temperature: Number($("temperature").value), max_tokens: Number($("tokens").value),
    stream: true, stream_options: { include_usage: true }, logprobs: true, top_logprobs: 5, token_sources: true,
  });
  const schema = $("schema").value.trim();
  if (!schema) return body;
  // The schema goes as typed, since parsing sorts keys such as "2", "1" and rounds long numbers.
  // The check proves that it is one whole value, which can't reach out of its field.
  try {
    JSON.parse(schema);
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
  return `${body.slice(0, -1)},"response_format":{"type":"json_schema","json_schema":{"name":"reply","schema":${schema}}}}`;
}

// Call before adding to the conversation. A view at the bottom is then kept there.
// It measures once a frame: each measurement lays out the whole reply, and tokens come in bursts.
function followChat() {
  if (followFrame) return;
  const chat = $("chat"), { scrollTop, scrollHeight, clientHeight } = chat;
  const atBottom = scrollHeight - scrollTop - clientHeight < 4;
  followFrame = requestAnimationFrame(() => {
    followFrame = null;
    const scrolledUp = chat.scrollTop < scrollTop, grew = chat.scrollHeight > scrollHeight;
    if (atBottom && grew && !scrolledUp) chat.scrollTop = chat.scrollHeight;
  });
}

function showTokens(reply, choice, decoder) {
  (choice.logprobs?.content ?? []).forEach((entry, at) => {
    const token = append(reply, "span", "token", decoder.decode(Uint8Array.from(entry.bytes), { stream: true }));
    const line = each => `${each.logprob.toFixed(3).padStart(8)}  ${JSON.stringify(each.token)}`;
    token.dataset.source = choice.token_sources[at];
    token.dataset.tip = [`${line(entry)}, ${token.dataset.source}`, "", ...entry.top_logprobs.map(line)].join("\n");
  });
}

function showUsage(reply, usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const generated = `${counted(usage.completion_tokens, "token")} in ${counted(usage.execution.steps, "step")}.`;
  append(reply, "small", "usage", `${generated} ${cached} of ${counted(usage.prompt_tokens, "prompt token")} ${cached === 1 ? "was" : "were"} cached.`);
}

function markCutOff(reply, reason) {
  append(reply, "small", "cut-off", `Cut off. ${reason}`);
}

// Puts a message back into the input, before anything that has been typed since.
function restoreMessage(text) {
  const input = $("message");
  if (input.value) input.setRangeText(`${text}\n`, 0, 0, "preserve");
  else input.value = text;
}

async function converse(signal) {
  // New chat replaces `messages`, so a reply that it interrupts changes only the old list.
  const history = messages, question = { role: "user", content: $("message").value };
  const body = requestBody([...history, question]);
  const asked = append($("chat"), "div", "message user", question.content);
  const reply = append($("chat"), "div", "message assistant"), decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  $("message").value = "";
  $("chat").scrollTop = $("chat").scrollHeight;
  let content = "", finishReason = null;
  try {
    for await (const { choices, usage } of events(await call("v1/chat/completions", signal, body))) {
      followChat();
      for (const choice of choices) {
        content += choice.delta.content ?? "";
        finishReason ??= choice.finish_reason;
        showTokens(reply, choice, decoder);
        if (choice.finish_reason === "length") markCutOff(reply, "The reply reached its token limit.");
      }
      if (usage) showUsage(reply, usage);
    }
  } catch (error) {
    if (!signal.aborted && !finishReason && !reply.hasChildNodes()) {
      asked.remove();
      reply.remove();
      restoreMessage(question.content);
      throw error;
    }
    followChat();
    if (!finishReason) markCutOff(reply, signal.aborted ? "You stopped the reply." : error.message);
  }
  history.push(question, { role: "assistant", content });
}

function setRunning(controller) {
  running = controller;
  // A button that is disabled drops the focus.
  if (running || document.activeElement === $("stop")) $("message").focus();
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
}

$("form").onsubmit = async event => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  showError(null);
  await converse(running.signal).catch(showError);
  running.abort(); // frees the server's row if the stream was left unread
  setRunning(null);
  $("form").dispatchEvent(new Event("settled"));
};
$("message").onkeydown = event => {
  // Safari ends an IME composition before its Enter arrives, and marks that with key code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("chat").replaceChildren();
  showError(null);
  $("message").focus();
};
document.onmousemove = ({ target, clientX, clientY }) => {
  const tip = $("tip");
  tip.textContent = target.dataset?.tip ?? "";
  tip.hidden = !tip.textContent;
  tip.style.left = `${Math.min(clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
};
