"""ModernBERT's real weights."""

import json
from pathlib import Path

import jsonschema
import pytest

from stepfuse.runtime.engine.messages import MaskedSpan
from stepfuse.runtime.models.files import locate
from support.engines import driving
from support.hub import real
from support.serving import serving

BERT = "answerdotai/ModernBERT-base"


@pytest.fixture(scope="module")
def server():
    settings = {"composition.preset": "auto", "composition.grammar_jump": True}
    with serving(real(BERT), settings) as running:
        yield running


def test_logits_match_those_of_transformers():
    want = json.loads((Path(__file__).parents[2] / "stored/modernbert.json").read_text())
    tokens, masked = tuple(want["tokens"]), tuple(want["masked"])
    block = MaskedSpan(tokens=tokens, masked=masked, least=99, threshold=1, in_order=False)
    with driving(locate(real(BERT))) as driver:
        runner, seen = driver.engine.target.runner, []
        head = runner.logits
        runner.logits = lambda hidden: seen.append(head(hidden)) or seen[-1]
        outcome = driver.ask(driver.open(1, logprobs=0), (), masked_span=block)
        for row, ids, logits in zip(seen[0], want["ids"], want["logits"], strict=True):
            assert [row[at].item() for at in ids] == pytest.approx(logits, abs=2e-3)
    assert outcome.revealed == masked
    assert list(outcome.tokens) == [ids[0] for ids in want["ids"]]


def test_the_gap_before_a_suffix_is_filled(server):
    asked = {"model": "m", "prompt": "The capital of France is", "suffix": ".", "temperature": 0}
    whole = server.openai.completions.create(**asked, max_tokens=1)
    assert whole.choices[0].text == " Paris"
    streamed = server.openai.completions.create(**asked, max_tokens=1, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == " Paris"
    assert server.http.get("/v1/capabilities").json()["method"] == "denoising"


def test_a_schema_gives_valid_json(server):
    city = {"type": "string", "maxLength": 12}
    schema = {
        "type": "object",
        "properties": {"capital": city, "large": {"type": "boolean"}},
        "required": ["capital", "large"],
        "additionalProperties": False,
    }
    body = {"prompt": "France, as JSON: ", "guided_json": schema, "temperature": 0}
    reply = server.http.post(
        "/v1/completions", json=body | {"denoising": {"threshold": 0.5}}
    ).json()
    jsonschema.validate(json.loads(reply["choices"][0]["text"]), schema)
    assert reply["usage"]["execution"]["forced_tokens"] > 0


def test_chat_is_refused_with_the_reason(server):
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert "no chat template" in response.json()["error"]["message"]
