"""Every real chat template: histories, calls and reasoning. It also writes docs/templates.md."""

import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepfuse.actors.chat.history import Fix
from stepfuse.actors.chat.tools import learning
from stepfuse.actors.grammar.masks import only_token
from stepfuse.actors.grammar.state import GrammarState
from support.dictation import ASK, Dictation
from support.families import has_own_syntax, tool
from support.templates import NAMES, markers_of, needs_templates, write_tokenizer

pytestmark = [needs_templates, pytest.mark.anyio]
PAGE = Path(__file__).parents[3] / "docs/templates.md"
TEXT = {"type": "string", "description": "A text."}
POINT = {"type": "object", "properties": {"y": {"type": "number"}, "x": {"type": "integer"}}}
TOOLS = [
    tool("write", ["path"], path=TEXT, force={"type": "boolean"}, at=POINT, rows={"type": "array"}),
    tool("now"),
]
ROWS = [{"k": "it's é", "on": False, "no": None}, [1, -2.5], "a\nb"]
CALLS = {
    "one": [("write", {"path": 'a/é "b".py\nline <two>'})],
    "two": [("write", {"path": "it's"}), ("now", {}), ("write", {"path": "7"})],
    "nested": [("write", {"rows": ROWS, "at": {"x": 1, "y": 0.5}, "path": ""})],
    "true": [("write", {"force": True, "path": "x"})],
}
# These don't render calls, and their prompts name no syntax.
BUILT_IN = {"command-r", "gemma2", "gemma3", "phi3.5"}
# What these models write, by their model cards, where the template doesn't render calls.
WRITTEN = {
    "smollm3": '<tool_call>\n{"name": "write", "arguments": {"path": "x"}}\n</tool_call>',
    "granite3.3": '<|tool_call|>[{"name": "write", "arguments": {"path": "x"}}]',
    "phi4-mini": '<|tool_call|>[{"name": "write", "arguments": {"path": "x"}}]<|/tool_call|>',
    "lfm2": '<|tool_call_start|>[write(path="x")]<|tool_call_end|>',
}
THOUGHTS = {
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>4",
    "ministral3-reasoning": "[THINK]Hm.[/THINK]4",
    "gemma4": "<|channel>thought\nHm.\n<channel|>4",
    "gemma4-interleaved": "<|channel>thought\nHm.\n<channel|>4",
    "command-r7b": "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>4<|END_RESPONSE|>",
    "granite3.3": "<think>Hm.</think><response>4</response>",
    "glm4.5": "\n<think>Hm.</think>\n4",
}
each_template = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def load(name):
        folder = tmp_path_factory.mktemp("template")
        return Dictation.of_tokenizer(folder, write_tokenizer(folder, name)[1])

    return load


def as_the_template_writes(own, name, calls):
    """A turn with these calls, from the bare template. None if it can't render them all."""
    style, start = own.chat.tool_fitting.style, own.chat.reply.calls.start
    written = [style.call(*call, at, f"abcdefgh{at}") for at, call in enumerate(calls)]
    turns = [*ASK, {"role": "assistant", "content": "", "tool_calls": written}]
    text = own.chat._template.attempt(turns, learning.TOOLS, add_generation_prompt=False).split(
        "Go."
    )[-1]
    if not all(called in text for called, _ in calls):
        return None
    ends = [*markers_of(name)["eos"], "<|START_OF_TURN_TOKEN|>"]
    return re.split("|".join(map(re.escape, ends)), text[text.index(start) :])[0].rstrip()


@each_template
async def test_calls_that_the_template_renders_pass_and_are_read_back(model, name):
    own = model(name)
    assert has_own_syntax(own.chat) == (name not in BUILT_IN)
    if name in BUILT_IN or name in WRITTEN:
        text = WRITTEN.get(name, WRITTEN["smollm3"])
        assert await own.read(text, tools=TOOLS) == ("", "", [("write", {"path": "x"})])
        return
    for kind, calls in CALLS.items():
        text = as_the_template_writes(own, name, calls)
        if text is None:
            assert (kind, name[:6]) in [("two", "llama3"), ("two", "gpt-os")]
            continue
        for choice in ("auto", "required"):
            assert await own.read(text, tools=TOOLS, tool_choice=choice) == ("", "", calls)
    wrong = as_the_template_writes(own, name, [("write", {"path": "x", "force": 3})])
    assert await own.said(wrong, tools=TOOLS) is None


@st.composite
def histories(draw):
    """Messages in any order of roles, with a text of its own in each place."""
    messages, texts, thoughts = [], [], []

    def text(among=texts):
        among.append(f"Text{len(texts)}x{len(thoughts)}end")
        return among[-1]

    kinds = st.sampled_from(["system", "developer", "user", "user", "assistant", "calls", "tool"])
    for kind in draw(st.lists(kinds, min_size=1, max_size=7)):
        if kind != "calls":
            messages.append({"role": kind, "content": text()})
            continue
        ids = [f"toolu_01-{len(messages)}/{at}" for at in range(draw(st.integers(1, 3)))]
        turn = {"role": "assistant", "content": text() if draw(st.booleans()) else None}
        arguments = [json.dumps({"path": text()}) for _ in ids]
        turn["tool_calls"] = [
            {"id": id, "function": {"name": "write", "arguments": own}}
            for id, own in zip(ids, arguments, strict=True)
        ]
        if field := draw(st.sampled_from([None, "reasoning", "reasoning_content"])):
            turn[field] = text(thoughts)
        answered = draw(st.permutations(ids))[draw(st.integers(0, 1)) :]
        messages += [
            turn,
            *({"role": "tool", "tool_call_id": id, "content": text()} for id in answered),
        ]
    return messages, texts


@each_template
@settings(max_examples=25)
@given(history=histories(), with_tools=st.booleans())
def test_any_history_is_rendered_whole(model, name, history, with_tools):
    messages, texts = history
    prompt = model(name).chat.render(messages, TOOLS * with_tools).prompt
    assert [text for text in texts if text not in prompt] == []


@each_template
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_an_agents_history_keeps_its_order_its_thought_and_the_templates_own_calls(
    model, name, field
):
    chat = model(name).chat
    calls = [
        {"id": f"call_{at}", "function": {"name": "write", "arguments": f'{{"path": "Path{at}"}}'}}
        for at in range(3)
    ]
    messages = [
        {"role": "system", "content": "Rules"},
        {"role": "developer", "content": "Sandbox"},
        {"role": "user", "content": "Folder"},
        {"role": "user", "content": "Task"},
        {"role": "assistant", "content": "The tag </think> ends it", "tool_calls": calls[:1]},
        {"role": "tool", "tool_call_id": "call_0", "content": "Result0"},
        {"role": "user", "content": "Hurry"},
        {"role": "system", "content": "Offline"},
        {"role": "assistant", "tool_calls": calls[1:], field: "Pondering"},
        {"role": "tool", "tool_call_id": "call_2", "content": "Result2"},
        {"role": "tool", "tool_call_id": "call_1", "content": "Result1"},
    ]
    prompt = chat.render(messages, TOOLS).prompt
    texts = [
        "Rules",
        "Sandbox",
        "Folder",
        "Task",
        "The tag",
        "Path0",
        "Result0",
        "Hurry",
        "Offline",
    ]
    places = [prompt.index(text) for text in [*texts, "Pondering", "Path1", "Result1", "Result2"]]
    assert places == sorted(places)
    assert chat.reply.calls.start in prompt[prompt.index("The tag") : prompt.index("Path0")]
    if Fix.RESULTS_AS_USER not in chat.tool_fitting.fixes:  # it didn't need the last resort
        fitted = "<tool_response>\nResult0\n</tool_response>"
        assert fitted not in prompt or "tool_response>" in chat._template.source


@each_template
def test_a_plain_chat_is_the_templates_own_rendering_with_its_own_default(model, name):
    chat = model(name).chat
    messages = [
        *ASK,
        {"role": "assistant", "content": "Gone."},
        {"role": "user", "content": "Again."},
    ]
    stock = chat._template.tokenizer._tokenizer.apply_chat_template
    tools = [] if name in ("hermes3", "command-r-plus") else None
    assert chat.render(messages).prompt == stock(
        messages, tools, tokenize=False, add_generation_prompt=True
    )


@each_template
def test_text_that_a_template_would_cut_survives(model, name):
    own, call = model(name), {"id": "a", "function": {"name": "now"}}
    messages = [
        {"role": "system", "content": "See src/think.py"},
        *ASK,
        {"role": "assistant", "content": "<think>a</think>Before </think> After"},
        *ASK,
        {"role": "assistant", "tool_calls": [call], "reasoning": "Pondering"},
        {"role": "tool", "tool_call_id": "a", "content": "Noon"},
        {"role": "system", "content": "Offline"},
    ]
    prompt = own.vocabulary.text_of(own.vocabulary.encode(own.chat.render(messages, TOOLS).prompt))
    texts = ["src/think.py", "Before </think> After", "Pondering", "Noon", "Offline"]
    assert [text for text in texts if text not in prompt] == []


@each_template
def test_documents_and_a_reply_that_has_begun(model, name):
    documents = [{"title": "Almanac", "text": "High at six"}]
    messages = [*ASK, {"role": "assistant", "content": "It is"}]
    prompt, reasoning, _ = model(name).chat.render(messages, continues=True, documents=documents)
    assert [text for text in ("Almanac", "High at six") if text not in prompt] == []
    assert (prompt[-5:], reasoning) == ("It is", "no")
    assert ("You can use these" in prompt) != (name in ("command-r7b", "granite3.3", "granite4.0"))


@pytest.mark.parametrize("name", [name for name in NAMES if markers_of(name)["reasons"]])
async def test_reasoning_is_told_apart_and_closed_in_the_templates_form(model, name):
    own, on = model(name), {"chat_template_kwargs": {"enable_thinking": True}}
    marks, rendered = own.chat.reply.reasoning, own.chat.render(ASK, (), {"enable_thinking": True})
    start = "" if rendered.reasoning == "open" else marks.start
    text = THOUGHTS.get(name, "<think>\nHm.\n</think>\n\n4")
    assert await own.read(text if start else text.removeprefix(marks.start), **on) == (
        "Hm.",
        "4",
        [],
    )
    state = GrammarState((await own.prepared(max_reasoning_tokens=1, **on)).rules)
    for token in own.vocabulary.encode(start) + own.vocabulary.encode("a"):
        state.advance(token)
    closing = b""
    while len(closing) < 99 and (token := only_token(await state.mask())) is not None:
        state.advance(token)
        closing += own.vocabulary.spellings[token]
    known = {"smollm3": "\n</think>\n", "qwen3": "\n</think>\n\n", "gemma4": "\n<channel|>"}
    assert closing.decode().startswith(known.get(name, marks.before_end + marks.end + marks.gap))


@pytest.mark.parametrize(
    "text",
    [
        '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"path":"x"}',
        '<|channel|>analysis to=functions.write<|message|>{\n  "path": "x"\n}',
        ' to=functions.write<|channel|>commentary <|constrain|>json<|message|>{"path": "x"}',
    ],
)
async def test_harmonys_ways_to_call(model, text):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    remark = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    said = await model("gpt-oss").read(thought + remark + text, tools=TOOLS)
    assert said == ("Hm.", "Wait.", [("write", {"path": "x"})])


async def test_harmony_goes_on_from_a_begun_reply_and_past_a_budget(model):
    own, onward = model("gpt-oss"), "<|end|><|start|>assistant"
    begun = {
        "messages": [*ASK, {"role": "assistant", "content": "Hel"}],
        "continue_final_message": True,
    }
    call = " to=functions.now<|channel|>commentary json<|message|>{}"
    assert await own.read(f"lo{onward}{call}", tools=TOOLS, **begun) == ("", "lo", [("now", {})])
    text = THOUGHTS["gpt-oss"].replace("Hm.", "a")
    assert await own.read(text, max_reasoning_tokens=2) == ("a", "4", [])


async def test_a_grammar_applies_to_harmonys_final_channel(model):
    own, answer = model("gpt-oss"), THOUGHTS["gpt-oss"]
    assert await own.read(answer, grammar={"type": "integer"}) == ("Hm.", "4", [])
    assert await own.said(answer, grammar={"type": "string"}) is None
    assert await own.said("4") is None


@pytest.mark.parametrize(
    "start", ['{"name"', '<|python_tag|>{"name"', '{"type": "function", "name"']
)
async def test_llamas_call_is_told_from_an_answer_in_json(model, start):
    own, call = model("llama3.1"), f'{start}: "now", "parameters": {{}}}}'
    for fields in ({}, {"grammar": {"type": "object"}}):
        assert await own.read(call, tools=TOOLS, **fields) == ("", "", [("now", {})])
        for answer in ('{"name": "Ada"}', '{"name": "nowhere"}', '{"name": "now"}'):
            assert await own.read(answer, tools=TOOLS, **fields) == ("", answer, [])
    assert await own.read('{"na', tools=TOOLS) == ("", '{"na', [])


def row_for(name, chat):
    def code(text):
        return f"`{text.splitlines()[0].strip().replace('|', chr(92) + '|')}`"

    calls, marks = chat.reply.calls, chat.reply.reasoning
    form = ("pairs" if calls.pairs else "JSON") + ("" if calls.between is not None else ", one")
    syntax = f"{code(calls.start)}, {form}" if has_own_syntax(chat) else "built-in"
    fixes = chat.chat_fitting.fixes | chat.tool_fitting.fixes
    changes = [str(number) for number, fix in enumerate(Fix, 1) if fix in fixes]
    changes += [] if chat.shows_tools else ["T"]
    default = {"no": "off", "may": "model's choice", "open": "on"}[chat.render(ASK).reasoning]
    reasoning = f"{code(marks.start)}, {default}" if marks else ""
    return f"| {name} | {syntax} | {reasoning} | {' '.join(changes)} |"


def test_the_report_is_current(model):
    head = ["| Template | Calls | Reasoning, and its default | Changes |", "|---|---|---|---|"]
    table = "\n".join([*head, *(row_for(name, model(name).chat) for name in NAMES)])
    before, marker, _ = PAGE.read_text().partition("<!-- templates -->\n")
    if os.environ.get("STEPFUSE_REWRITE_DOCS"):
        PAGE.write_text(f"{before}{marker}{table}\n")
    assert PAGE.read_text() == f"{before}{marker}{table}\n"
    assert re.findall(r"(?m)^\| (\d+) \|", before) == [str(at + 1) for at in range(len(Fix))]
