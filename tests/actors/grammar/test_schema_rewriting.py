"""Schemas that llguidance doesn't take as they are, checked against `jsonschema`."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepfuse import RequestError
from stepfuse.actors.grammar.conditions import rewrite_conditions
from stepfuse.actors.grammar.schemas import overlapping_one_of
from stepfuse.actors.grammar.shapes import Document
from support.dictation import Dictation
from support.models import EOS

pytestmark = pytest.mark.anyio
SCALARS = st.sampled_from([None, True, False, 0, 1, 2.5, "", "a", "ab", "b-", "abc"])
KEYS = st.sampled_from("xyz")
VALUES = st.one_of(SCALARS, st.dictionaries(KEYS, SCALARS), st.lists(SCALARS, max_size=2))
LEAVES = st.one_of(
    st.builds(dict, const=SCALARS),
    st.builds(dict, enum=st.lists(SCALARS, min_size=1, max_size=3)),
    st.builds(dict, type=st.sampled_from(["string", "number", "object", "boolean"])),
    st.dictionaries(
        st.sampled_from(["minimum", "exclusiveMaximum", "minLength", "maxItems"]), st.just(1)
    ),
)
NAMES = st.lists(KEYS, unique=True, max_size=2)
OBJECTS = st.fixed_dictionaries(
    {}, optional={"properties": st.dictionaries(KEYS, LEAVES), "required": NAMES}
)
PARTS = st.one_of(LEAVES, OBJECTS)


@pytest.fixture(scope="module")
def model(tiny):
    return Dictation.of_tokenizer(tiny(), [EOS])


async def passes(model, schema, value):
    return await model.said(json.dumps(value), grammar=schema) is not None


@settings(max_examples=200)
@given(
    schema=st.fixed_dictionaries(
        {"if": PARTS, "then": PARTS},
        optional={
            "else": PARTS,
            "dependencies": st.dictionaries(KEYS, NAMES | OBJECTS, max_size=2),
        },
    ),
    values=st.lists(VALUES, min_size=6, max_size=6),
)
def test_rewritten_conditions_mean_the_same(schema, values):
    rewritten = json.loads(json.dumps(schema))
    rewrite_conditions(rewritten)
    assert set(rewritten) == {"allOf"}
    before, after = map(jsonschema.Draft7Validator, (schema, rewritten))
    assert list(map(after.is_valid, values)) == list(map(before.is_valid, values))


async def test_conditions_are_enforced_or_refused_by_name(model):
    schema = {
        "type": "object",
        "properties": {"land": {"type": "string"}, "zip": {"type": "integer"}, "box": {}},
        "if": {"properties": {"land": {"const": "US"}}, "required": ["land"]},
        "then": {"required": ["zip"]},
        "else": {"properties": {"zip": {"maximum": 9}}},
        "dependentRequired": {"box": ["land"]},
    }
    lands = ({}, {"land": "US"}, {"land": "U"}, {"land": "USA"})
    for value in (
        land | rest for land in lands for rest in ({}, {"zip": 10}, {"zip": 1, "box": 1})
    ):
        valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert await passes(model, schema, value) == valid, value
    with pytest.raises(RequestError, match='"if"'):
        await model.prepared(grammar=schema | {"if": {"pattern": "a"}})


async def test_an_unknown_format_is_an_annotation(model):
    assert await passes(model, {"type": "string", "format": "file-path"}, "any")
    assert not await passes(model, {"type": "string", "format": "uuid"}, "any")


async def test_large_integers_are_exact_or_refused(model):
    for schema in ({"const": 2**53 + 1}, {"enum": [1, [2**53 + 1]]}):
        with pytest.raises(RequestError, match=next(iter(schema))):
            await model.prepared(grammar=schema)
    with pytest.raises(RequestError, match="const at #/components/a"):
        await model.prepared(
            grammar={"$ref": "#/components/a", "components": {"a": {"const": 2**53 + 1}}}
        )
    assert await passes(model, {"const": 10**18}, 10**18)
    assert not await passes(model, {"type": "integer", "minimum": 2**53 + 1}, 2**53)
    assert not await passes(model, {"type": "integer", "maximum": 2**53 + 3}, 2**53 + 4)
    assert await passes(model, {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -5)


async def test_very_many_optional_properties(model):
    def schema(count):
        return {"type": "object", "properties": {f"p{at}": {"type": "null"} for at in range(count)}}

    assert await passes(model, schema(501), {"p3": None, "p500": None})
    with pytest.raises(RequestError, match="more than 2000 optional"):
        await model.prepared(grammar=schema(2001))


def test_tagged_branches_are_not_compared_in_pairs(monkeypatch):
    def branch(tag):
        properties = {"version": {"const": 1}, "kind": {"enum": [tag]}}
        return {"type": "object", "properties": properties, "required": ["version", "kind"]}

    compared, disjoint = [], Document.disjoint
    monkeypatch.setattr(Document, "disjoint", lambda *given: compared.append(1) or disjoint(*given))
    tagged = [branch(f"t{at}") for at in range(250)]
    assert overlapping_one_of({"oneOf": tagged}) is None
    assert overlapping_one_of({"oneOf": [{"const": at} for at in range(250)]}) is None
    assert not compared
    assert overlapping_one_of({"oneOf": [*tagged, {"type": "null"}]}) is None
    assert len(compared) <= 500
    assert overlapping_one_of({"oneOf": [*tagged, branch("t7")]}) == "#"
    assert overlapping_one_of({"oneOf": [*tagged, {"type": "object"}]}) == "#"
