"""Replies that are spooled and sent in pieces are the same as those that are held whole."""

import json
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepfuse import Request
from stepfuse.actors import spool, transcript
from stepfuse.actors.checkpoints import checkpoint
from stepfuse.api.http import encoding
from support.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
BODIES = {
    "chat/completions": {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 4} | SEEDED,
    "completions": {"prompt": ["The river runs", "Bread"], "echo": True, "logprobs": 3} | SEEDED,
    "responses": {"input": "Hello", "top_logprobs": 2, "seed": 1, "max_output_tokens": 20},
}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), {"memory.prefix_cache": False, "composition.max_rows": 1}) as running:
        yield running


def make_everything_long(monkeypatch):
    monkeypatch.setattr(transcript, "_RECENT_BYTES", 2000)
    monkeypatch.setattr(transcript, "_LONG_BYTES", 0)
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 1)
    monkeypatch.setattr(checkpoint, "_PIECE", 2)
    monkeypatch.setattr(encoding, "_BATCH_BYTES", 500)
    monkeypatch.setattr(encoding, "_SIZED_BYTES", 1000)


def said(response):
    body = json.loads(response.text, parse_float=lambda text: pytest.approx(float(text), abs=1e-3))
    return body.get("choices") or body["output"][0]["content"]


@pytest.mark.parametrize("path", list(BODIES))
def test_a_long_reply_is_the_same_in_chunks_and_from_the_journal(server, path, monkeypatch):
    def post(**options):
        return server.http.post(f"/v1/{path}", json=BODIES[path], **options)

    held = post()
    make_everything_long(monkeypatch)
    chunked, *keyed = post(), *(post(headers={"idempotency-key": path}) for _ in range(2))
    assert int(held.headers["content-length"]) == len(held.content)
    assert chunked.headers["transfer-encoding"] == "chunked"
    for other in (chunked, *keyed):
        body = other.json()
        assert (body.get("choices") or body["output"][0]["content"]) == said(held)


def test_a_spooled_stream_gives_its_checkpoint_and_its_result(server, monkeypatch):
    request = Request(prompt="The river runs", n=2, logprobs=2, prompt_logprobs=True, **SEEDED)

    async def run():
        async with server.runtime.stream(request) as stream:
            deltas = [await anext(stream) for _ in range(25)]
            saved = stream.checkpoint()
        async with server.runtime.resume(saved) as stream:
            return deltas, await stream.result()

    make_everything_long(monkeypatch)
    deltas, result = server.portal.call(run)
    for index, choice in enumerate(result.choices):
        own = [delta for delta in deltas if delta.choice == index]
        logprobs = tuple(entry for delta in own for entry in delta.logprobs)
        assert (choice.logprobs[: len(logprobs)], len(choice.logprobs)) == (logprobs, 20)
        assert len(choice.prompt_logprobs) == result.usage.prompt_tokens - 1
    assert result.prompt_logprobs == deltas[0].prompt_logprobs


def test_with_no_temporary_folder_only_a_long_reply_fails(server, monkeypatch, tmp_path):
    make_everything_long(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    body = BODIES["chat/completions"]
    response = server.http.post("/v1/chat/completions", json=body)
    assert (response.status_code, "TMPDIR" in response.text) == (503, True)
    streamed = server.http.post("/v1/chat/completions", json=body | {"stream": True})
    assert streamed.text.endswith("data: [DONE]\n\n")


VALUES = st.recursive(
    st.text("\0[a", max_size=3) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("\0b"), inner, max_size=3),
)


@given(VALUES)
def test_iterators_are_written_as_the_lists_that_they_would_make(value):
    def lazy(own):
        if isinstance(own, dict):
            return {key: lazy(item) for key, item in own.items()}
        return map(lazy, own) if isinstance(own, list) else own

    assert json.loads(b"".join(encoding.json_pieces(lazy(value)))) == value
