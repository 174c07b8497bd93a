"""What commit b4d6013 released still stands. That commit made every sample that is read here."""

import json
from pathlib import Path

import pytest

from stepfuse import Request
from support.serving import opened, serving
from support.surface import surface
from support.templates import needs_templates, write_random

STORED = Path(__file__).parent / "stored"


def samples(name):
    return [json.loads(line) for line in (STORED / name).read_text().splitlines()]


def test_names_flags_settings_routes_and_metrics(tiny):
    with serving(tiny()) as server:
        request = {
            "prompt": "Once",
            "max_tokens": 3,
            "prediction": {"type": "content", "content": "a"},
        }
        server.http.post("/v1/completions", json=request).raise_for_status()
        released = set((STORED / "surface-v1.txt").read_text().splitlines())
        assert sorted(released - surface(server)) == []


@pytest.mark.anyio
async def test_seeded_tokens(tiny):
    async with opened(tiny()) as runtime:
        for sample in samples("tokens-v1.jsonl"):
            result = await runtime.generate(Request(**sample["request"]))
            assert [list(choice.tokens) for choice in result.choices] == sample["tokens"]


@needs_templates
@pytest.mark.anyio
@pytest.mark.parametrize("sample", samples("calls-v1.jsonl"), ids=lambda sample: sample["template"])
async def test_checkpoints_that_record_no_call_syntax(tmp_path, sample):
    """Each has choices that were cut before a call, or inside one."""
    async with (
        opened(write_random(tmp_path, sample["template"])) as runtime,
        runtime.resume(sample["checkpoint"]) as events,
    ):
        choices = (await events.result()).choices
    calls = [[[c.id, c.name, c.arguments] for c in choice.tool_calls] for choice in choices]
    assert calls == [own for _, _, own in sample["replies"]]
    assert [choice.text for choice in choices] == [text for _, text, _ in sample["replies"]]
