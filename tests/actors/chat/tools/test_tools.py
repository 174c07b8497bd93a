"""Tool calls and reasoning, in each family's syntax."""

import json
from importlib import import_module

import jsonschema
import pytest

from stepfuse import Request, RequestError
from stepfuse.actors.chat.tools.reader import CallReader
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.actors.output import joined_calls
from support.dictation import Dictation
from support.families import FAMILIES, family, has_own_syntax, tool
from support.serving import assert_same, opened

pytestmark = pytest.mark.anyio
ASK = [{"role": "user", "content": "Go."}]
TEXT, SHORT = {"type": "string"}, {"type": "string", "maxLength": 5}
POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}}}
POINT |= {"required": ["x"], "additionalProperties": False}
TOOLS = [
    tool("write", ["path"], path=TEXT, body=TEXT, size={"type": "number"}, at={"type": "array"}),
    tool("write_all", force={"type": "boolean"}, note={"type": ["string", "null"]}),
    tool("now"),
]
CALLS = [
    ("write", {"path": "a/é.py", "body": 'x = "<b>"\\\n\t}]</p', "size": -1.5, "at": [{"k": "]"}]}),
    ("write_all", {"force": True, "note": None}),
    ("now", {}),
    ("write", {"path": "7"}),
]
BOUNDED = [
    tool(
        "set",
        ["mode", "point"],
        mode={"enum": ["on", "off", 3, None]},
        label=SHORT,
        code={"type": "string", "pattern": "^[A-C]{2}$|^z$"},
        day={"type": "string", "format": "date"},
        point={"$ref": "#/$defs/point"},
        either={"anyOf": [SHORT, {"$ref": "#/$defs/point"}, {"type": "null"}]},
    ),
    tool("now"),
]
BOUNDED[0]["function"]["parameters"]["$defs"] = {"point": POINT}


@pytest.fixture(scope="module", params=FAMILIES)
async def served(request, tiny):
    async with opened(tiny(**family(request.param))) as runtime:
        yield request.param, runtime


@pytest.fixture(scope="module")
async def qwen(tiny):
    async with opened(tiny(**family("qwen3_coder"))) as runtime:
        yield runtime


def turn(calls, content=""):
    written = [
        {"id": f"abcdefgh{at}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": written}


def as_the_template_writes(runtime, calls):
    text = runtime.model_info.chat.render([*ASK, turn(calls)]).prompt
    return text.split("assistant\n")[1].removesuffix("<|im_end|>\n<|im_start|>")


async def prepared_for(runtime, **fields):
    return await Dictation(runtime.model_info).prepared(**fields)


async def dictate(runtime, *texts, **fields):
    return await Dictation(runtime.model_info).said(*texts, **fields)


async def test_what_the_template_writes_passes_the_masks_and_is_read_back(served):
    name, runtime = served
    assert has_own_syntax(runtime.model_info.chat) == (name != "builtin")
    text = as_the_template_writes(runtime, CALLS)
    said = await dictate(runtime, f"<think>\nHm. <\n</think>\n\nA <b>.\n{text}", tools=TOOLS)
    assert said == ("Hm. <", "A <b>.", CALLS)
    assert await dictate(runtime, text, tools=TOOLS, parallel_tool_calls=False) is None
    for wrong in ([("now", {}), ("erase", {})], [("write", {})], [("write_all", {"force": 1})]):
        assert await dictate(runtime, as_the_template_writes(runtime, wrong), tools=TOOLS) is None


async def test_calls_cut_at_every_point(served):
    _, runtime = served
    prepared = await prepared_for(runtime, tools=TOOLS)
    text = as_the_template_writes(runtime, CALLS).removeprefix(prepared.syntax.start)
    text = runtime.model_info.vocabulary.symbols_of(text)
    for pieces in [*([text[:at], text[at:]] for at in range(len(text))), text]:
        reader = CallReader(
            prepared.syntax, prepared.signatures, runtime.model_info.vocabulary, str
        )
        found = [call for piece in pieces for call in reader.feed(piece)]
        assert [(c.name, json.loads(c.arguments)) for c in joined_calls(found)] == CALLS
        assert [call.id for call in found if call.name] == ["0", "1", "2", "3"]
    assert max(len(call.arguments) for call in found) < 12, "arguments should stream"


async def test_a_random_models_calls_match_their_schemas_and_mlx_lms_parser(served):
    name, runtime = served
    vocabulary, syntax = runtime.model_info.vocabulary, runtime.model_info.chat.reply.calls
    request = Request(
        messages=ASK,
        tools=BOUNDED,
        tool_choice="required",
        parallel_tool_calls=False,
        n=16,
        seed=1,
        chat_template_kwargs={"lead": "<think></think>"},
        temperature=3,
    )
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in BOUNDED}
    choices = (await runtime.generate(request)).choices
    for choice in choices:
        assert (choice.finish_reason, choice.text) == ("tool_calls", "")
        (call,) = choice.tool_calls
        checker = jsonschema.FormatChecker(["date"])
        jsonschema.validate(json.loads(call.arguments), schemas[call.name], format_checker=checker)
        if name != "builtin" and call.name == "now":
            parser = import_module(f"mlx_lm.tool_parsers.{name}")
            text = b"".join(vocabulary.spellings[token] for token in choice.tokens).decode()
            body = text.removeprefix(syntax.start).removesuffix(parser.tool_call_end)
            assert parser.parse_tool_call(body, BOUNDED)["name"] == "now"
    assert {choice.tool_calls[0].name for choice in choices} == set(schemas)
    assert len({choice.tool_calls[0].id for choice in choices}) == 16


async def test_tool_choice(qwen):
    call, other = (as_the_template_writes(qwen, [each]) for each in (CALLS[2], CALLS[3]))
    named = {"type": "function", "function": {"name": "now"}}
    assert await dictate(qwen, "Just text.\n", tools=TOOLS) == ("", "Just text.\n", [])
    assert await dictate(qwen, call, tools=TOOLS, tool_choice="none") == ("", call, [])
    assert await dictate(qwen, call, tools=TOOLS, tool_choice=named) == ("", "", [CALLS[2]])
    assert await dictate(qwen, other, tools=TOOLS, tool_choice=named) is None
    assert await dictate(qwen, f"So{call}", tools=TOOLS, tool_choice="required") is None
    assert await dictate(qwen, "", tools=TOOLS, tool_choice="required") is None


async def test_tools_beside_a_grammar_and_stops(qwen):
    call = as_the_template_writes(qwen, [CALLS[3]])
    both = {"tools": TOOLS, "grammar": POINT}
    assert await dictate(qwen, '{"x": 1}', **both) == ("", '{"x": 1}', [])
    assert await dictate(qwen, f"<think>a</think>{call}", **both) == ("a", "", [CALLS[3]])
    assert await dictate(qwen, "Text", **both) is None
    said = await dictate(qwen, f"<think>7</think>Ok p{call}", tools=TOOLS, stop=["7", "pa"])
    assert said == ("7", "Ok p", [CALLS[3]])


async def test_odd_but_harmless_declarations_and_histories(qwen):
    blank = tool("now")
    blank["function"]["parameters"]["properties"] = None
    calls = [CALLS[2], ("set", {"to": ""})]
    text = as_the_template_writes(qwen, calls)
    assert await dictate(qwen, text, tools=[blank, tool("set", to={"enum": [""]})]) == (
        "",
        "",
        calls,
    )
    assert await dictate(qwen, "One ", tools=TOOLS, stop=" ") == ("", "One", [])
    cut = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "a", "arguments": '{"x": "y'}}],
    }
    assert '{"x": "y' in qwen.model_info.chat.render([*ASK, cut]).prompt


async def test_a_grammar_starts_after_the_reasoning(qwen):
    assert await dictate(qwen, '<think>{ no</think>{"x": 1}', grammar=POINT) == (
        "{ no",
        '{"x": 1}',
        [],
    )
    assert await dictate(qwen, "<think>It can't end here.", grammar=POINT) is None
    assert await dictate(qwen, "<think>It can here.") == ("It can here.", "", [])
    opening, closed = {"lead": "<think>\n"}, {"lead": "<think></think>\n"}
    assert await dictate(qwen, "a</think>b<think>", chat_template_kwargs=opening) == (
        "a",
        "b<think>",
        [],
    )
    assert await dictate(qwen, "<think>", grammar=POINT, chat_template_kwargs=closed) is None


async def test_a_token_may_run_past_a_marker_only_into_the_templates_own_text(tiny):
    async with opened(tiny(added=(">x", ">\n"), vocab_size=512)) as runtime:
        vocabulary = runtime.model_info.vocabulary
        state = GrammarState((await prepared_for(runtime, tools=TOOLS)).rules)
        (stray,), (usual,) = vocabulary.encode(">x"), vocabulary.encode(">\n")
        for token in vocabulary.encode("So <tool_cal"):
            state.advance(token)
        assert allows(await state.mask(), stray)
        state.advance(*vocabulary.encode("l"))
        assert [allows(await state.mask(), token) for token in (stray, usual)] == [False, True]
        call = as_the_template_writes(runtime, [CALLS[2]])
        assert await dictate(runtime, f"So {call}", tools=TOOLS) == ("", "So", [CALLS[2]])


async def test_a_call_inside_reasoning_is_a_call(served):
    _, runtime = served
    call = as_the_template_writes(runtime, [CALLS[3]])
    for fields in ({}, {"grammar": POINT}, {"tool_choice": "required"}):
        said = await dictate(runtime, f"<think>Hm.\n{call}", tools=TOOLS, **fields)
        assert said == ("Hm.", "", [CALLS[3]])


async def test_a_marker_that_is_spelt_out_is_text(tiny):
    async with opened(tiny(**family("glm47"))) as runtime:
        texts = ["<think>a </", "think> b</think>c <tool", "_call> d"]
        assert await dictate(runtime, *texts, tools=TOOLS) == (
            "a </think> b",
            "c <tool_call> d",
            [],
        )
        assert await dictate(runtime, "<", "think>a") == ("", "<think>a", [])
        call = ("write", {"path": "x</arg_value>y"})
        first, rest = as_the_template_writes(runtime, [call]).split("/", 2)[:2], "arg_value>y"
        texts = ["/".join(first) + "/", f"{rest}</arg_value></tool_call>"]
        assert await dictate(runtime, *texts, tools=TOOLS) == ("", "", [call])


async def test_a_newline_after_the_last_call_may_end_the_reply(qwen):
    call = as_the_template_writes(qwen, [CALLS[2]])
    assert await dictate(qwen, f"{call}\n", tools=TOOLS) == ("", "", [CALLS[2]])


async def test_fill_skips_forwards_only_inside_a_call_and_changes_nothing(tiny):
    folder, results = tiny(**family("json_tools")), []
    for fill in (False, True):
        async with opened(folder, {"composition.fill": fill}) as runtime:
            (start,) = runtime.model_info.vocabulary.encode("<tool_call>")
            request = Request(
                messages=ASK,
                tools=BOUNDED[:1],
                logit_bias={start: 5},
                seed=2,
                logprobs=1,
                parallel_tool_calls=False,
                max_tokens=300,
            )
            results.append(await runtime.generate(request))
            typed = await runtime.generate(Request(prompt="a", grammar={"const": "a long one"}))
            assert typed.usage.forced_tokens == 0
    assert_same(*results)
    plain, filled = (result.usage for result in results)
    assert results[0].finish_reason == "tool_calls"
    assert (plain.forced_tokens, plain.steps) == (0, plain.completion_tokens)
    assert filled.steps < plain.steps / 1.5


async def test_fill_rules(tiny):
    rules = [{"after": "e", "text": " [eve] "}]
    fields = {"prompt": "The", "seed": 0, "max_tokens": 120, "ignore_eos": True, "logprobs": 0}
    async with opened(tiny(), {"composition.fill": True}) as runtime:
        result = await runtime.generate(Request(fill=rules, **fields))
        assert 1 < result.text.count("e [eve] ") == result.text.count("[eve]")
        assert result.usage.steps <= 120 - result.usage.forced_tokens + 1
        assert [entry.token for entry in result.logprobs] == list(result.tokens)
        # Proposals that run through a rule's trigger are held to the rule.
        unfilled = await runtime.generate(Request(**fields))
        for guess in (result, unfilled):
            got = await runtime.generate(Request(fill=rules, prediction=guess.text, **fields))
            assert_same(got, result)
            assert got.usage.proposed_tokens
        # A grammar outranks a rule.
        bound = await runtime.generate(Request(prompt="a", fill=rules, grammar={"const": "bed"}))
        assert bound.text == '"bed"'


async def test_the_builtin_convention_shows_tools_calls_and_results(tiny):
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "noon"}
    async with opened(tiny()) as runtime:
        messages = [*ASK, turn([CALLS[2]] * 2, "Wait."), result, result]
        text = runtime.model_info.chat.render(messages, TOOLS).prompt
    assert text.startswith("<|im_start|>system\nYou can call")
    assert '{"name": "write_all"' in text
    assert 'Wait.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n<tool_call>' in text
    assert "user\n<tool_response>\nnoon\n</tool_response>\n<tool_response>\nnoon" in text


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [tool("a"), tool("a")]}, "tools[1].function.name", "twice"),
        ({"tools": [tool('a"')]}, "tools[0].function.name", "regex"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", "custom"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": tool("b")}, "tool_choice", "not among"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos", "tools"),
        ({"fill": [{"after": "a", "text": "b"}]}, "fill", "composition.fill"),
    ],
    ids=str,
)
async def test_refusals_name_the_field(qwen, fields, param, named):
    with pytest.raises(RequestError) as refusal:
        await qwen.generate(Request(messages=ASK, **fields))
    assert refusal.value.param == param
    assert named in str(refusal.value)
