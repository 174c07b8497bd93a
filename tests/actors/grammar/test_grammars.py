"""The kinds of grammar, what they refuse, and jumps and proposals against plain masked decoding."""

import asyncio
import dataclasses
import datetime
import enum
import json
import threading
import time
from typing import Annotated, Literal

import anyio
import jsonschema
import msgspec
import pydantic
import pytest
from outlines import types

from stepfuse import GenerationError, Request, RequestError
from stepfuse.actors.grammar.compiler import Compiler
from stepfuse.actors.grammar.shapes import Document
from support.serving import assert_same, opened
from support.staging import cheap_proposals

pytestmark = pytest.mark.anyio
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
RECORD = {
    "type": "object",
    "properties": {
        "the harbour": {"type": "string", "maxLength": 6},
        "morning tide": {"enum": ["the river runs", "the boats wait"]},
        "invoices": {"type": "array", "items": SMALL, "maxItems": 3},
        "currency": {"type": "boolean"},
        "total": SMALL,
    },
    "required": ["the harbour", "morning tide", "total"],
    "additionalProperties": False,
}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "a (green)"


class Cat(msgspec.Struct, tag=True):
    purrs: bool


class Dog(msgspec.Struct, tag=True):
    colour: Colour


class Yes(pydantic.BaseModel):
    kind: Literal["yes"]


class No(pydantic.BaseModel):
    kind: Literal["no"]


class Vote(pydantic.BaseModel):
    answer: Annotated[Yes | No, pydantic.Field(discriminator="kind")]


@dataclasses.dataclass
class Flag:
    on: bool


@pytest.fixture(scope="module")
async def runtime(tiny):
    async with opened(tiny()) as running:
        yield running


@pytest.mark.parametrize(
    ("grammar", "check"),
    [
        (Dog, lambda value: isinstance(value.colour, Colour)),
        (Cat | Dog, lambda value: isinstance(value, Cat | Dog)),
        (Vote, lambda value: isinstance(value.answer, Yes | No)),
        (Flag, lambda value: value in (Flag(True), Flag(False))),
        (tuple[Yes, No], lambda value: value == (Yes(kind="yes"), No(kind="no"))),
        (Literal["a.b", 7], lambda value: value in ("a.b", 7)),
        (Colour, lambda value: isinstance(value, Colour)),
        (bool, lambda value: isinstance(value, bool)),
        (datetime.date, lambda value: isinstance(value, datetime.date)),
        (datetime.time, lambda value: isinstance(value, datetime.time)),
        ({"const": "a<|im_end|>b"}, lambda value: value == "a<|im_end|>b"),
        ({"type": "string", "format": "date"}, datetime.date.fromisoformat),
        (SMALL, lambda value: value in range(100)),
        (types.Regex("[a-c]{3}") + "!", lambda value: len(value) == 4 and value[3] == "!"),
        (types.CFG('start: "(" start ")" | "x"'), lambda value: value.strip("()") == "x"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
async def test_each_kind_of_grammar_gives_its_value(runtime, grammar, check):
    result = await runtime.generate(Request(prompt="a", grammar=grammar, n=4, seed=0))
    assert all(check(choice.parsed) for choice in (result, *result.choices))
    assert msgspec.json.decode(msgspec.json.encode(result))["text"] == result.text


class Open(pydantic.BaseModel, extra="allow"):
    on: bool


@pytest.mark.parametrize(
    ("kind", "keys"), [(Flag, {"on"}), (Yes, {"kind"}), (Cat, {"type", "purrs"}), (Open, None)]
)
async def test_a_class_gets_only_its_own_keys_unless_it_asks_for_more(runtime, kind, keys):
    result = await runtime.generate(Request(prompt="a", grammar=kind, n=16, seed=0, max_tokens=40))
    if keys:
        assert all(json.loads(choice.text).keys() == keys for choice in result.choices)
    else:
        assert any(", " in choice.text for choice in result.choices)


async def test_a_reply_that_was_cut_short_has_no_value(runtime):
    result = await runtime.generate(Request(prompt="a", grammar=RECORD, max_tokens=3))
    with pytest.raises(GenerationError, match="length"):
        result.parsed  # noqa: B018


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ({"not": {"type": "null"}}, '"not"'),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"items": {"oneOf": [SMALL, {"type": "number"}]}}, "oneOf at #/items"),
        ({"$ref": "#/x/a", "x": {"a": {"oneOf": [SMALL, SMALL]}}}, "oneOf"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"const": "x" * 2**20}, "grammar.max_bytes"),
        (types.CFG('start: a\na[stop="x"]: /.*/'), "stop"),
        (types.CFG('start: %json {"x-guidance": {"lenient": true}}'), "x-guidance"),
        (types.CFG("start: missing"), "missing"),
        (types.Regex("(a"), "unclosed"),
        (types.JsonSchema(SMALL, whitespace_pattern=""), "whitespace_pattern"),
        (list[threading.Thread], "Unable to generate"),
        ({"type": "string", "format": "date", "const": "2023-02-29"}, "nsatisfiable"),
        ("a|b", "ambiguous"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_cannot_be_enforced_is_refused_by_name(runtime, grammar, named):
    with pytest.raises(RequestError, match=named) as refusal:
        await runtime.generate(Request(prompt="a", grammar=grammar))
    assert refusal.value.param == "grammar"


def tagged(value, **rest):
    return {"type": "object", "properties": {"k": {"const": value}}} | rest


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({"type": "string"}, SMALL, None),
        ({"type": "integer"}, {"type": "number"}, 1),
        ({"enum": [1, "a"]}, {"enum": [2, "b"]}, None),
        ({"const": 1}, {"const": 1.0}, 1),
        (SMALL, {"type": "number", "exclusiveMinimum": 99}, None),
        (SMALL, {"minimum": 99}, 99),
        ({"type": "string", "maxLength": 1}, {"type": "string", "minLength": 2}, None),
        ({"maxLength": 1}, {"minLength": 2}, 0),
        (tagged(1, required=["k"]), tagged(2), None),
        (tagged(1), tagged(2), {}),
        (tagged(1, required=["k"]), {"additionalProperties": False}, None),
        (
            tagged(1, required=["k"]),
            {"additionalProperties": False, "patternProperties": {"k": {}}},
            {"k": 1},
        ),
    ],
    ids=str,
)
def test_disjointness_is_proved_only_where_it_holds(first, second, shared):
    assert Document({}).disjoint(first, second) == (shared is None)
    if shared is not None:
        jsonschema.validate(shared, {"allOf": [first, second]})


async def test_a_grammar_that_compiles_slowly_delays_only_its_request(tiny, monkeypatch):
    gate, build = threading.Event(), Compiler._build

    def slow(self, grammar, *rest):
        return gate.wait() if "slow" in grammar.text else build(self, grammar, *rest)

    async def refused():
        with pytest.raises(RequestError, match="compile_seconds"):
            await runtime.generate(Request(prompt="a", grammar={"const": "slow"}))

    monkeypatch.setattr(Compiler, "_build", slow)
    async with opened(tiny(), {"grammar.compile_seconds": 1}) as runtime:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(refused)
            await anyio.wait_all_tasks_blocked()
            assert (await runtime.generate(Request(prompt="a", grammar={"const": 1}))).parsed == 1
        gate.set()


def record_requests():
    fields = {"prompt": "The river", "grammar": RECORD}
    yield from (Request(seed=seed, **fields) for seed in range(3))
    yield Request(seed=3, n=2, logprobs=2, prompt_logprobs=True, repetition_penalty=1.5, **fields)
    yield Request(temperature=0, logprobs=0, **fields)
    yield from (Request(seed=0, max_tokens=cap, logprobs=0, **fields) for cap in (1, 3, 14))
    yield from (Request(seed=0, stop="ing ti", logprobs=tops, **fields) for tops in (None, 1))
    yield from (Request(prompt="a", grammar={"const": "all forced"}, logprobs=k) for k in (None, 1))


@pytest.mark.parametrize("whitespace", ["spaced", "compact", "flexible"])
async def test_jumps_and_proposals_save_steps_and_change_nothing(tiny, monkeypatch, whitespace):
    cheap_proposals(monkeypatch)
    runs = []
    for features in (
        [],
        ["grammar_jump"],
        ["grammar_proposals"],
        ["grammar_jump", "grammar_proposals"],
    ):
        settings = {f"composition.{name}": True for name in features}
        async with opened(tiny(), settings | {"grammar.whitespace": whitespace}) as runtime:
            runs.append([await runtime.generate(request) for request in record_requests()])
    for run in runs[1:]:
        for got, want in zip(run, runs[0], strict=True):
            assert_same(got, want)
    plain, jumped, proposed, both = (sum(result.usage.steps for result in run) for run in runs)
    assert jumped < plain
    if whitespace != "flexible":
        assert (1.5 * jumped < plain, 1.3 * proposed < plain, both < jumped) == (True,) * 3
    whole = runs[0][0]
    jsonschema.validate(whole.parsed, RECORD)
    separators = {"spaced": (", ", ": "), "compact": (",", ":")}.get(whitespace)
    tail = {"total": whole.parsed["total"]}
    assert not separators or whole.text.endswith(json.dumps(tail, separators=separators)[1:])


async def test_flexible_whitespace_is_bounded(tiny):
    async with opened(tiny(), {"grammar.whitespace": "flexible"}) as runtime:
        (space,) = runtime.model_info.vocabulary.encode(" ")
        schema = {"type": "array", "maxItems": 0}
        result = await runtime.generate(
            Request(prompt="a", grammar=schema, logit_bias={space: 100})
        )
    assert result.text.strip() == "[" + " " * 40 + "]"


async def test_requests_that_arrive_together_compile_their_grammar_once(tiny, monkeypatch):
    built, build = [], Compiler._build

    def slow(*given):
        built.append(time.sleep(0.2))
        return build(*given)

    monkeypatch.setattr(Compiler, "_build", slow)
    request = Request(prompt="a", grammar={"enum": ["x", "y"]})
    async with opened(tiny()) as runtime:
        results = await asyncio.gather(*(runtime.generate(request) for _ in range(8)))
    assert {result.text for result in results} <= {'"x"', '"y"'}
    assert len(built) == 1
