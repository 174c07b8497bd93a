"""The page at `/`, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.serving import serving, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
MARKUP = "<img src=x onerror=document.title=1><b>é</b>"
PAINTED = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_conversation(tiny):
    settings = {"grammar_jump": True, "echo": True, "draft": {"model": tiny(blur=0.3)}}
    with (
        serving(tiny(), {"composition": settings, "server.api_keys": ["key"]}) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser,
    ):
        page, asked, faults = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        expect.set_options(timeout=30_000)
        page.goto(str(server.http.base_url))
        page.get_by_label("API key").fill("key")
        expect(page.locator("#model")).to_have_text(str(tiny()))

        def send(message, schema=""):
            page.get_by_label("JSON Schema").fill(schema)
            page.get_by_label("Message").fill(message)
            page.get_by_label("Message").press("Enter")
            return page.locator(".assistant").last

        # A reply's tokens have their sources and logprobs.
        page.get_by_label("Most tokens").fill("60")
        reply = send("Hello")
        expect(reply.locator(".usage")).to_contain_text("steps")
        body = {
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": 60,
            "temperature": 0,
        }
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
        reply = send(MARKUP, json.dumps({"const": MARKUP}))
        expect(page.locator(".usage")).to_have_count(2)
        assert json.loads("".join(reply.locator(".token").all_text_contents())) == MARKUP
        assert reply.locator("[data-source=forced]").count() > 5
        assert (page.locator("#chat img, #chat b").count(), page.title()) == (0, "stepfuse")
        posted = [request.post_data_json for request in asked if request.method == "POST"]
        assert [turn["role"] for turn in posted[-1]["messages"]] == ["user", "assistant", "user"]

        # A refusal is shown, and the message isn't lost.
        for schema, complaint in (("{", "not JSON"), ('{"not": {}}', "response_format")):
            send("Again", schema)
            expect(page.get_by_role("alert")).to_contain_text(complaint)
            expect(page.get_by_label("Message")).to_have_value("Again")

        page.get_by_label("Most tokens").fill("30000")
        send(
            "On and on",
            json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 9000}),
        )
        wait_until(lambda: server.runtime.batch.stats.rows)
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: not server.runtime.batch.stats.rows)
        assert all(request.url.startswith(str(server.http.base_url)) for request in asked)
        assert not faults
