"""The page at `/`, in Chromium."""

import json
import shutil

import pytest

from support.serving import serving, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect, sync_playwright = playwright.expect, playwright.sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
MARKUP = "<img src=x onerror=document.title=1><b>é</b>"
PAINTED = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
BELOW_THE_VIEW = "e => e.scrollHeight - e.scrollTop - e.clientHeight"
ENDLESS = json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 9000})
# Each POST waits for `answer()`, and its body is then whatever the test puts into `stream`.
SCRIPTED_FETCH = """() => {
  const real = fetch;
  window.posted = [];
  window.fetch = (path, options) => options.method !== "POST" ? real(path, options) :
    new Promise((resolve, reject) => {
      posted.push(JSON.parse(options.body));
      const body = new ReadableStream({ start(controller) { window.stream = controller; } });
      window.answer = status => resolve(new Response(body, { status }));
      options.signal.addEventListener("abort", () => {
        reject(options.signal.reason);
        stream.error(options.signal.reason);
      });
    });
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


class Playground:
    """The page's controls, and the requests that it has made."""

    def __init__(self, page):
        self.page, self.requests = page, []
        page.on("request", lambda request: self.requests.append(request))
        self.message, self.key = page.get_by_label("Message"), page.get_by_label("API key")
        self.alert, self.key_status = page.get_by_role("alert"), page.get_by_role("status")
        self.chat, self.reply = page.get_by_role("log"), page.locator(".assistant").last

    @property
    def posts(self):
        return [request for request in self.requests if request.method == "POST"]

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def send(self, message, schema="", tokens=60):
        expect(self.button("Send")).to_be_enabled()
        self.page.get_by_label("Most tokens").fill(str(tokens))
        self.page.get_by_label("JSON Schema").fill(schema)
        self.message.fill(message)
        self.message.press("Enter")


class ScriptedReplies:
    """Stands in for the server's replies, so that a test decides when each event comes."""

    def __init__(self, page):
        self._page = page
        page.evaluate(SCRIPTED_FETCH)

    @property
    def conversations(self):
        return self._page.evaluate("posted.map(body => body.messages.map(turn => turn.content))")

    def begin(self, status=200):
        self._page.evaluate("status => answer(status)", status)

    def write(self, text):
        self._page.evaluate("text => stream.enqueue(new TextEncoder().encode(text))", text)

    def say(self, text, finish_reason=None, times=1):
        """Sends a token, and returns once the page has drawn it."""
        token = {"token": text, "logprob": 0, "bytes": list(text.encode()), "top_logprobs": []}
        choice = {
            "delta": {"content": text},
            "logprobs": {"content": [token]},
            "token_sources": ["sampled"],
            "finish_reason": finish_reason,
        }
        self.write(f"data: {json.dumps({'choices': [choice]})}\n\n" * times)
        expect(self._page.locator(".token").last).to_have_text(text)
        self._page.evaluate("new Promise(requestAnimationFrame)")

    def fail(self, message):
        self.write(f"data: {json.dumps({'error': {'message': message}})}\n\n")

    def close(self):
        self._page.evaluate("stream.close()")

    def reset(self):
        self._page.evaluate("stream.error(new TypeError('network error'))")


@pytest.fixture(scope="module")
def server(tiny):
    settings = {"grammar_jump": True, "echo": True, "draft": {"model": tiny(blur=0.3)}}
    with serving(tiny(), {"composition": settings, "server.api_keys": ["key"]}) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as chromium,
    ):
        expect.set_options(timeout=30_000)
        yield chromium.new_context()


@pytest.fixture
def ui(server, browser):
    """A fresh page, with the right key entered."""
    url, faults = str(server.http.base_url), []
    with browser.new_page() as page:
        ui = Playground(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        ui.key.fill("key")
        yield ui
    assert all(request.url.startswith(url) for request in ui.requests)
    assert not faults


@pytest.fixture
def replies(ui):
    return ScriptedReplies(ui.page)


def test_a_model_can_be_chosen(browser, tiny, pooling):
    models = {MARKUP: {"id": tiny(seed=1)}, "vectors": {"id": pooling("bert")}}
    with serving(tiny(), {"models": models}) as server, browser.new_page() as page:
        ui, menu = Playground(page), page.get_by_label("Model")
        page.goto(str(server.http.base_url))
        names = [f"{tiny()} (loaded)", f"{MARKUP} (unloaded)", "vectors (embedding, unloaded)"]
        expect(menu.locator("option")).to_have_text(names)
        expect(menu.locator("option:disabled")).to_have_text(names[2:])
        menu.select_option(MARKUP)
        ui.send("Hello", tokens=3)
        expect(menu.locator("option:checked")).to_have_text(f"{MARKUP} (loaded)")
        wait_until(lambda: server.metric("model_requests_total", model=MARKUP) == 1)


def test_tokens_have_their_sources_and_logprobs(ui, server, tiny):
    page, reply = ui.page, ui.reply
    expect(page.locator("#model")).to_have_text(str(tiny()))
    ui.send("Hello")
    expect(reply.locator(".usage")).to_contain_text("steps")
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 60, "temperature": 0}
    whole = server.http.post(
        "/v1/chat/completions", json=body | {"logprobs": True}, headers={"x-api-key": "key"}
    )
    want = whole.json()["choices"][0]["logprobs"]["content"]
    expect(reply.locator(".token")).to_have_count(len(want))
    colours = {
        reply.locator(f"[data-source={source}]").first.evaluate(
            "e => getComputedStyle(e).backgroundColor"
        )
        for source in ("sampled", "draft")
    }
    assert len(colours) == 2
    at = next(at for at, entry in enumerate(want) if entry["token"].strip().isalpha())
    reply.locator(".token").nth(at).hover()
    assert float(page.locator("#tip").inner_text().split()[0]) == pytest.approx(
        want[at]["logprob"], abs=2e-3
    )
    wait_until(lambda: page.locator("#batch").evaluate(PAINTED))

    # Markup from the model and from the user stays text.
    ui.send(MARKUP, json.dumps({"const": MARKUP}))
    expect(page.locator(".usage")).to_have_count(2)
    assert json.loads("".join(reply.locator(".token").all_text_contents())) == MARKUP
    assert reply.locator("[data-source=forced]").count() > 5
    assert (page.locator("#chat img, #chat b").count(), page.title()) == (0, "stepfuse")
    turns = ui.posts[-1].post_data_json["messages"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "user"]


def test_a_reply_that_reaches_its_limit_or_is_stopped_is_marked_as_cut_off(ui, server):
    ui.send("Hello", tokens=1)
    expect(ui.reply.locator(".cut-off")).to_contain_text("token limit")
    expect(ui.reply.locator(".usage")).to_contain_text("1 token in 1 step.")

    ui.send("Hello", '{"const": 1}')
    expect(ui.page.locator(".usage")).to_have_count(2)
    expect(ui.button("Send")).to_be_enabled()
    expect(ui.reply.locator(".cut-off")).to_have_count(0)

    ui.send("On and on", ENDLESS, tokens=30000)
    expect(ui.reply).to_contain_text("[")
    ui.button("Stop").click()
    expect(ui.reply.locator(".cut-off")).to_contain_text("You stopped")
    expect(ui.message).to_be_focused()
    wait_until(lambda: not server.runtime.batch.stats.rows)


def test_a_stream_that_fails_part_way_is_marked_as_cut_off(ui, replies):
    for end, reason in (
        (replies.close, "The connection to the server was lost"),
        (replies.reset, "The connection to the server was lost"),
        (lambda: replies.write("data: {\n\n"), "can't read"),
        (lambda: replies.fail(MARKUP), MARKUP),
    ):
        ui.send("Hello")
        replies.begin()
        replies.say("Half")
        end()
        expect(ui.reply.locator(".cut-off")).to_contain_text(reason)
        expect(ui.reply.locator(".token")).to_have_text("Half")

    # Once a reply has finished, only its counts can be lost.
    ui.send("Hello")
    replies.begin()
    replies.say("Whole", finish_reason="stop")
    replies.reset()
    expect(ui.button("Send")).to_be_enabled()
    expect(ui.reply).to_have_text("Whole")


def test_text_typed_during_a_reply_stays(ui, replies):
    ui.send("First")
    ui.page.keyboard.type("Sec")
    replies.begin()
    replies.say("One")
    ui.page.keyboard.type("ond\n")
    replies.say("Two", finish_reason="stop")
    replies.write("data: [DONE]\n\n")
    expect(ui.button("Send")).to_be_enabled()
    expect(ui.message).to_have_value("Second")
    assert replies.conversations == [["First"]]


def test_a_message_that_gets_only_an_error_returns_to_the_input(ui, replies):
    ui.send("First")
    replies.begin()
    ui.page.keyboard.type("Sec")
    replies.fail("out of memory")
    expect(ui.alert).to_contain_text("out of memory")
    ui.page.keyboard.type("ond")
    expect(ui.message).to_have_value("First\nSecond")
    expect(ui.chat).to_be_empty()

    ui.send("Again")
    assert replies.conversations[-1] == ["Again"]


def test_a_new_chat_keeps_nothing_of_a_running_reply(ui, replies):
    ui.send("Old")
    ui.button("New chat").click()
    expect(ui.button("Send")).to_be_enabled()
    expect(ui.chat).to_be_empty()
    expect(ui.message).to_have_value("")
    ui.send("New")
    assert replies.conversations[-1] == ["New"]


def test_the_view_follows_a_stream_only_from_the_bottom(ui, replies):
    lines = "line\n" * 40
    ui.send("Hello")
    replies.begin()
    replies.say(f"{lines}one")
    assert ui.chat.evaluate("e => e.scrollTop") > 100
    assert ui.chat.evaluate(BELOW_THE_VIEW) <= 1

    ui.chat.evaluate("e => e.scrollTop = 100")
    replies.say(f"{lines}two")
    assert ui.chat.evaluate("e => e.scrollTop") == 100

    ui.chat.evaluate("e => e.scrollTop = e.scrollHeight")
    replies.say(f"{lines}three")
    replies.close()
    expect(ui.reply.locator(".cut-off")).to_be_in_viewport()

    ui.chat.evaluate("e => e.scrollTop = 100")
    ui.send("More")
    expect(ui.page.get_by_text("More", exact=True)).to_be_in_viewport()


def test_a_burst_of_tokens_is_not_laid_out_one_by_one(ui, replies):
    devtools = ui.page.context.new_cdp_session(ui.page)
    devtools.send("Performance.enable")
    ui.send("Hello")
    replies.begin()
    replies.say("word ", times=300)
    expect(ui.reply.locator(".token")).to_have_count(300)
    metrics = {m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]}
    assert 0 < metrics["LayoutCount"] < 100


def test_a_schema_is_sent_as_typed(ui):
    schema = """{"type": "object", "additionalProperties": false, "required": ["2", "1"],
      "properties": {"2": {"const": "b"}, "1": {"const": "a"}}}"""
    ui.send("Hello", schema)
    expect(ui.reply.locator(".usage")).to_be_visible()
    assert list(json.loads("".join(ui.reply.locator(".token").all_text_contents()))) == ["2", "1"]
    assert schema in ui.posts[-1].post_data

    schema = '{"const": 12345678901234567}'
    with ui.page.expect_request("**/chat/completions") as sent:
        ui.send("Hello", schema)
    assert schema in sent.value.post_data


def test_a_bad_schema_is_explained_and_adds_no_field_to_the_request(ui):
    for schema, complaint in (
        ("{", "The schema is not valid JSON"),
        ('{}}}, "n": 2, "metadata": {"a": {"b": 1', "The schema is not valid JSON"),
        ('{"not": {}}', "response_format"),
    ):
        ui.send("Again", schema)
        expect(ui.alert).to_contain_text(complaint)
        expect(ui.message).to_have_value("Again")
    assert len(ui.posts) == 1
    ui.button("New chat").click()
    expect(ui.alert).to_be_empty()


def test_a_server_that_is_down_gets_a_plain_message_until_it_is_back(ui):
    ui.page.route("**/*", lambda route: route.abort("connectionrefused"))
    ui.send("Hello", tokens=1)
    expect(ui.alert).to_contain_text("The server can't be reached")
    expect(ui.page.locator("#load")).to_contain_text("The server can't be reached")

    ui.page.route("**/*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    ui.message.press("Enter")
    expect(ui.alert).to_contain_text("HTTP status 502")

    ui.page.unroute("**/*")
    expect(ui.alert).to_be_empty()
    expect(ui.page.locator("#load")).to_contain_text("MiB of KV")
    ui.message.press("Enter")
    expect(ui.reply.locator(".usage")).to_be_visible()
    assert ui.posts[-1].post_data_json["messages"] == [{"role": "user", "content": "Hello"}]


def test_the_page_says_whether_a_key_works(ui):
    for key, verdict in (
        ("", "This server needs an API key"),
        ("ключ", "An API key can only have ASCII"),
        ("wrong", "The API key is wrong"),
    ):
        ui.key.fill(key)
        expect(ui.key_status).to_contain_text(verdict)
        ui.send("Hello")
        expect(ui.alert).to_contain_text(verdict)
    ui.key.fill(" key ")
    expect(ui.key_status).to_have_text("The API key works.")
    expect(ui.alert).to_be_empty()


def test_the_input_keeps_the_focus_after_a_click_on_send(ui, replies):
    ui.message.fill("Hello")
    ui.button("Send").click()
    expect(ui.message).to_be_focused()


def test_the_enter_that_ends_an_ime_composition_sends_nothing(ui, replies):
    ui.message.fill("日本")
    # Safari ends the composition first, and then reports only this key code.
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        ui.message.dispatch_event("keydown", {"key": "Enter"} | composing)
    assert replies.conversations == []
    ui.message.dispatch_event("keydown", {"key": "Enter"})
    assert replies.conversations == [["日本"]]
