"""What a tool's schema does to its calls, in JSON, XML, Python's and Gemma's notations."""

import json
import random

import jsonschema
import pytest

from stepfuse import RequestError
from stepfuse.actors.chat.tools.declarations import Extras
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.sources import Grammar
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.actors.output import joined_calls
from support.dictation import ASK, Dictation
from support.families import family, tool
from support.models import EOS
from support.serving import outside_data

pytestmark = pytest.mark.anyio
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
KINDS = ["json_tools", "qwen3_coder", "glm47", "python_reprs", "gemma4_nested"]


@pytest.fixture(scope="module", params=KINDS)
def model(request, tiny):
    return Dictation.of_tokenizer(tiny(**family(request.param)), [EOS])


@pytest.fixture(scope="module")
def xml(tiny):
    return Dictation.of_tokenizer(tiny(**family("qwen3_coder")), [EOS])


def function(schema, **more):
    return {"type": "function", "function": {"name": "f", "parameters": schema, **more}}


def taking(value, **more):
    return function({"type": "object", "properties": {"x": value}, "required": ["x"]}, **more)


async def passes(model, declared, arguments):
    """Whether the call, as the template writes it, passes the masks. It must be read back equal."""
    call = {"function": {"name": "f", "arguments": arguments}}
    prompt = model.chat.render([*ASK, {"role": "assistant", "tool_calls": [call]}]).prompt
    text = prompt.split("assistant\n")[1].removesuffix("<|im_end|>\n<|im_start|>")
    said = await model.said(text, tools=[declared])
    assert said in (None, ("", "", [("f", arguments)]))
    return said is not None


async def test_arguments_come_in_any_order_at_any_depth(model):
    inner = {"type": "object", "properties": {"a": INTEGER, "b": TEXT}, "required": ["a"]}
    declared = tool("f", ["path", "at"], path=TEXT, offset=INTEGER, limit=INTEGER, at=inner)
    assert await passes(
        model, declared, {"limit": 5, "at": {"b": "", "a": 1}, "path": "p", "offset": 9}
    )
    assert not await passes(model, declared, {"limit": 5, "at": {"a": 1}})
    assert not await passes(model, declared, {"path": "p", "at": {"b": "c"}})
    assert not await passes(model, declared, {"path": "p", "at": {"a": 1}, "other": 1})


async def test_an_argument_comes_once(xml):
    pair = "<parameter=x>\n1\n</parameter>\n"
    for count in (1, 2):
        text = f"<tool_call>\n<function=f>\n{pair * count}</function>\n</tool_call>"
        assert bool(await xml.said(text, tools=[taking(INTEGER)])) == (count == 1)


async def test_a_free_form_object_has_any_keys(model):
    arguments = {"colour": "red", "size": 3, "é x": [{"a": None}], "on": True}
    assert await passes(model, function({"type": "object"}), arguments)
    assert await passes(model, taking({"type": "object"}), {"x": arguments})
    counts = function({"properties": {"name": TEXT}, "additionalProperties": INTEGER})
    assert await passes(model, counts, {"nam": 1, "name": "n", "names": 2})
    assert not await passes(model, counts, {"other": "n"})
    for closed in (None, {}, {"type": "object", "properties": {}}):
        assert not await passes(model, function(closed), {"colour": "red"})


UNENFORCEABLE = [
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 1], ["a"]),
    ({"type": "string", "pattern": r"^(?!\.)\w+$", "maxLength": 3}, "look-around", ".a", "abcd"),
    ({"type": "string", "pattern": r"^\cA[^]$", "minLength": 2}, "regex", "ab", "a"),
    ({"type": "integer", "not": {"const": 1}, "maximum": 5}, '"not"', 1, 6),
    ({"type": "float", "enum": [1.5]}, "float", 1.5, 2),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1, [1]),
    ({"type": "integer", "$ref": "other.json"}, "other.json", 1, [1]),
    ({"type": "integer", "x-guidance": {"lenient": True}}, "x-guidance", 1, [1]),
    ({"const": 2**53 + 1}, "const", 2**53 + 1, 2**53),
    ({"type": "object", "required": True, "properties": {"a": INTEGER}}, "required", {}, {"a": []}),
]


@pytest.mark.parametrize(("schema", "named", "taken", "still_wrong"), UNENFORCEABLE, ids=str)
async def test_what_cannot_be_enforced_is_dropped_or_if_strict_refused(
    model, schema, named, taken, still_wrong
):
    assert await passes(model, taking(schema), {"x": taken})
    assert not await passes(model, taking(schema), {"x": still_wrong})
    with pytest.raises(RequestError, match=named) as refusal:
        await model.prepared(tools=[tool("a"), taking(schema, strict=True)])
    assert refusal.value.param == "tools[1].function.parameters"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "extra", [{}, {"minLength": 20}, {"pattern": "x"}, {"type": ["string", "null"]}], ids=str
)
async def test_long_strings(model, strict, extra):
    text = "go()\n</para <b> x" * 3
    for most in (2000, 10**6, 2**53 - 1):
        assert await passes(
            model, taking(TEXT | {"maxLength": most} | extra, strict=strict), {"x": text}
        )
    short = taking(TEXT | {"maxLength": len(text) - 1} | extra, strict=strict)
    assert not await passes(model, short, {"x": text})


async def test_very_many_properties(model):
    def numbered(count):
        return {f"p{at}": INTEGER for at in range(count)}

    assert await passes(model, tool("f", [], **numbered(501)), {"p500": 1, "p3": 2})
    assert not await passes(model, tool("f", [], **numbered(501)), {"p500": [1]})
    assert await passes(model, tool("f", [], **numbered(2001)), {"p2000": 1})
    whole = dict.fromkeys(sorted(numbered(70)), 1)
    assert await passes(model, tool("f", **dict.fromkeys(whole, INTEGER)), whole)


async def test_conditions_and_recursion(model):
    tree = {
        "type": "object",
        "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}},
    }
    schema = {
        "properties": {
            "kind": {"enum": ["a", "b"]},
            "n": INTEGER,
            "m": INTEGER,
            "t": {"$ref": "#/$defs/t"},
        },
        "dependencies": {"m": ["n"]},
        "if": {"properties": {"kind": {"const": "a"}}, "required": ["kind"]},
        "then": {"required": ["t"]},
        "$defs": {"t": tree},
    }
    cases = [{}, {"m": 1}, {"m": 1, "n": 2}, {"kind": "a"}, {"kind": "b"}, {"t": {"kids": [1]}}]
    for arguments in [*cases, {"t": {"kids": [{"kids": []}]}, "kind": "a"}]:
        valid = jsonschema.Draft7Validator(schema).is_valid(arguments)
        assert await passes(model, function(schema, strict=True), arguments) == valid, arguments


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (
            {"properties": {"x": {"anyOf": [INTEGER | {"minimum": 1}, {"const": "auto"}]}}},
            [{"x": 5}, {"x": "auto"}],
            [{"x": 0}],
        ),
        (
            {"properties": {"x": {"type": ["number", "string"]}, "y": {"minimum": 0}}},
            [{"x": 1e-7, "y": 5}],
            [],
        ),
        (
            {"properties": {"zip": TEXT, "p": TEXT | {"pattern": "(^$)|(^a+$)"}}},
            [{"zip": "12345", "p": "a"}],
            [{"other": 1}],
        ),
        (
            {
                "properties": {"zip": TEXT},
                "anyOf": [{"properties": {"v": x}} for x in (TEXT, INTEGER)],
            },
            [{"zip": "12345"}],
            [],
        ),
        ({"properties": {"a": TEXT}, "patternProperties": {"^x_": INTEGER}}, [{"x_1": 1}], []),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, [{"c": 1}], [{"a": 1}]),
    ],
    ids=["bounds or a word", "exponent", "anchors", "alternatives", "patterns", "dependent"],
)
async def test_one_awkward_part_leaves_the_rest_of_a_schema_standing(model, schema, right, wrong):
    verdicts = [await passes(model, function(schema), each) for each in right + wrong]
    assert verdicts == [True] * len(right) + [False] * len(wrong)


async def test_what_bare_text_cannot_hold_never_strands_a_call(xml):
    word = "a\n</parameter>"
    assert await random_call(xml, taking({"enum": [word]}), 0) == {"x": word}
    assert await passes(xml, function({"type": "object"}), {"xml:lang": "en"})
    swallowing = Grammar("lark", 'start: "(" start ")" | /[^()]+/', "format")
    open_ended = {"properties": {"y": INTEGER}, "additionalProperties": True}
    for declared, named in [
        (taking(TEXT, extras=Extras(swallowing)), "recursion"),
        (
            function({"anyOf": [{"properties": {"x": INTEGER}}, open_ended]}, strict=True),
            "x differs",
        ),
    ]:
        with pytest.raises(RequestError, match=named):
            await xml.prepared(tools=[declared])


PATCH = r"""
start: "*** Begin" LF line+ "*** End" LF?  // a comment
line: ("+" | "-") /(.*)/ LF -> changed
%import common.LF
"""
SUMS = r"""
start: term ("\x2b" term)*
?term: INT | "(" start ")" | "\"" "a".."c" "\""
%import common.INT
%ignore " "
"""


@pytest.mark.parametrize(
    ("kind", "definition", "right", "wrong"),
    [
        ("lark", PATCH, '*** Begin\n+a = "\\n"\t</p é\n-\n*** End\n', "*** Begin\nx\n*** End"),
        ("lark", SUMS, '1 + (2+"b")', "1 + (2"),
        ("regex", r'^(?s:a.)b\s"\d+[^x]$', 'a\nb\t"12\\', 'a\nb\t"12x'),
    ],
    ids=["patch", "recursive", "regex"],
)
async def test_a_custom_tools_input_follows_its_grammar(model, kind, definition, right, wrong):
    declared = taking(TEXT, extras=Extras(Grammar(kind, definition, "format")))
    assert await passes(model, declared, {"x": right})
    assert not await passes(model, declared, {"x": wrong})


async def random_call(model, declared, seed):
    """The arguments of a walk through the masks, or None if it runs on for too long."""
    prepared, draw = (
        await model.prepared(tools=[declared], tool_choice="required", parallel_tool_calls=False),
        random.Random(seed),
    )
    state, parser, calls = GrammarState(prepared.rules), prepared.parser(0), []
    spellings = model.vocabulary.spellings
    weights = [40 if own[:1] in b"\"']}<\n" else 1 for own in spellings]
    for token in model.vocabulary.encode(prepared.syntax.start):
        state.advance(token)
    for _ in range(300):
        mask = await state.mask()
        allowed = [token for token in range(len(spellings)) if allows(mask, token)]
        (token,) = draw.choices(allowed, [weights[token] for token in allowed])
        calls += parser.feed(state.advance(token))[2]
        if state.complete:
            return json.loads(joined_calls(calls)[0].arguments)
    return None


@pytest.mark.parametrize("kind", KINDS)
async def test_real_schemas_never_block_a_chat_and_hold_when_strict(tiny, kind):
    """Each notation takes its share of the schemas."""
    model, checked = Dictation.of_tokenizer(tiny(**family(kind)), [EOS]), 0
    for seed, case in enumerate(outside_data("schemas.jsonl")[KINDS.index(kind) :: len(KINDS)]):
        await random_call(model, function(case["schema"]), seed)
        try:
            arguments = await random_call(model, function(case["schema"], strict=True), seed)
        except RequestError:
            continue
        if arguments is not None:
            jsonschema.validate(arguments, case["schema"])
            checked += 1
    assert checked >= 5
