"""What coding agents send: to real templates on scripted models, and to a real model."""

import json
import re
import time
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from stepfuse.actors.hints import dropped
from stepfuse.runtime.engine.messages import Step
from support.agents import prompt_of
from support.families import family
from support.hub import real
from support.serving import engine_of, outside_data, serving
from support.templates import needs_templates, write_random, write_scripted

GRANITE = "ibm-granite/granite-4.0-350m"
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "get_tide", "description": "Gives the time of high tide at a port."}
QUESTION = "When is high tide at Brest?"
SEA = {"type": "namespace", "name": "mcp__sea", "description": "Sea data."}
SEA |= {"tools": [{"type": "function", "parameters": PORT, **TIDE}]}
NOTE = {"type": "custom", "name": "note"}
NOTE |= {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /.*/ "\\n")+'}}


@pytest.fixture(scope="module")
def granite():
    with serving(real(GRANITE), {"composition.preset": "auto"}) as server:
        yield server


@pytest.fixture(scope="module")
def unscripted(tmp_path_factory):
    """unscripted("qwen3.5") is a server with that template on random weights."""
    with ExitStack() as stack:
        yield cache(
            lambda template: stack.enter_context(
                serving(write_random(tmp_path_factory.mktemp("random"), template))
            )
        )


@pytest.fixture
def scripted(unscripted, tmp_path):
    """Gives a server whose reply to this body is `script`, and the prompt that the body gives."""

    @contextmanager
    def serve(template, path, body, script):
        server = unscripted(template)
        if path == "/v1/messages":
            length = server.http.post(f"{path}/count_tokens", json=body).json()["input_tokens"]
            prompt = None
        else:
            tokens = server.http.post(f"{path}/render", json=body).json()["token_ids"]
            length, prompt = len(tokens), server.runtime.model_info.vocabulary.text_of(tokens)
        if not script:
            yield server, prompt
            return
        texts = [script] if isinstance(script, str) else script
        with serving(write_scripted(tmp_path, template, [(length, texts)])) as server:
            yield server, prompt

    return serve


def message_of(reply):
    return reply["choices"][0]["message"]


def arguments_of(reply):
    return [json.loads(call["function"]["arguments"]) for call in message_of(reply)["tool_calls"]]


def said(reply):
    return message_of(reply).get("reasoning_content"), message_of(reply)["content"]


def cached_with_another_header(reply, prompt, again):
    changed = again(lambda text: text.replace("cch=11111", "cch=22222"))
    return changed["usage"]["input_tokens"] == 1 < changed["usage"]["cache_read_input_tokens"]


ANSWERED = (
    *("tool-lookahead-builtin", "tool-unique-items", "codex-mixed-tools", "tool-reference-block"),
    *("late-system-message", "roles-must-alternate", "codex-verbosity", "thinking-display"),
)
FOR_ANY_WEIGHTS = (*ANSWERED, "seed-minus-one", "billing-block-cached")
EXPECTED = {
    **dict.fromkeys(ANSWERED, lambda reply, *_: reply["usage"]),
    "arguments-out-of-order-xml": lambda reply, *_: (
        arguments_of(reply) == [{"path": "a.txt", "limit": 5, "offset": 9}]
    ),
    "free-form-arguments": lambda reply, *_: "red" in json.dumps(arguments_of(reply)[0]),
    "codex-namespace-tool": lambda reply, *_: (
        (reply["output"][0]["namespace"], reply["output"][0]["name"]) == ("mcp__sea", "get_tide")
    ),
    "chat-prefill": lambda reply, *_: said(reply)[1].startswith(" 3"),
    "seed-minus-one": lambda reply, _, again: any(said(again(str)) != said(reply) for _ in "ab"),
    "codex-two-systems": lambda _, prompt, __: "Be brief." in prompt and "No network." in prompt,
    "reasoning-field-replayed": lambda _, prompt, __: "Look up the almanac." in prompt,
    "call-inside-reasoning": lambda reply, *_: arguments_of(reply) == [{"port": "Brest"}],
    "spelt-think-end": lambda reply, *_: said(reply) == ("The tag is </think> of course.", "Done."),
    "harmony-channels": lambda reply, *_: said(reply) == ("Easy sum.", "4"),
    "effort-reaches-template": lambda _, prompt, __: "Reasoning: high" in prompt,
    "bracket-think": lambda reply, *_: said(reply) == ("Easy sum.", "4"),
    "tool-max-length-2000-xml": lambda reply, *_: arguments_of(reply) == [{"code": "go()"}],
    "billing-block-cached": cached_with_another_header,
}


@pytest.mark.parametrize("name", EXPECTED)
def test_reported_cases(request, scripted, name):
    cases = {case["id"]: case for case in outside_data("agents.jsonl")}
    assert cases.keys() == EXPECTED.keys()
    path, body, model = (cases[name][key] for key in ("path", "body", "model"))

    def check(server, prompt):
        def again(change):
            response = server.http.post(path, content=change(json.dumps(body)), headers=headers)
            assert response.status_code == 200, response.text
            return response.json()

        headers = {"content-type": "application/json"}
        reply = again(str)
        assert EXPECTED[name](reply, prompt, again), reply

    if name in FOR_ANY_WEIGHTS and model == GRANITE:
        model = "mock:granite4.0"
    if model == GRANITE:
        check(request.getfixturevalue("granite"), None)
        return
    if "script" in cases[name]:  # these tokenizers are small, and spell most words out
        body["max_tokens"] *= 3
    with scripted(model.removeprefix("mock:"), path, body, cases[name].get("script")) as own:
        check(*own)


def test_a_real_tool_loop_in_chat(granite):
    tools = [{"type": "function", "function": TIDE | {"parameters": PORT}}]
    messages = [{"role": "user", "content": QUESTION}]
    fields = {"model": "m", "tools": tools, "temperature": 0, "max_tokens": 40}
    first = granite.openai.chat.completions.create(messages=messages, **fields).choices[0].message
    (call,) = first.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_tide",
        {"port": "Brest"},
    )
    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": "06:10"}]
    second = granite.openai.chat.completions.create(messages=messages, **fields)
    assert "6:10" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 0.8 * second.usage.prompt_tokens


def test_a_real_tool_loop_in_messages(granite):
    tools = [TIDE | {"input_schema": PORT}, {"type": "web_search_20250305", "name": "web_search"}]
    messages = [{"role": "user", "content": QUESTION}]
    fields = {"model": "m", "tools": tools, "max_tokens": 40, "extra_body": {"temperature": 0}}
    with granite.anthropic().messages.stream(messages=messages, **fields) as stream:
        (use,) = stream.get_final_message().content
    assert (use.name, use.input) == ("get_tide", {"port": "Brest"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "06:10"}
    messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert (
        "6:10" in granite.anthropic().messages.create(messages=messages, **fields).content[0].text
    )


def test_a_real_tool_loop_in_responses(granite):
    items = [{"role": "user", "content": QUESTION}]
    fields = {
        "model": "m",
        "tools": [SEA, {"type": "web_search"}],
        "temperature": 0,
        "max_output_tokens": 48,
    }
    (call,) = granite.openai.responses.create(input=items, **fields).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == (
        "mcp__sea",
        "get_tide",
        {"port": "Brest"},
    )
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "06:10"}]
    assert "6:10" in granite.openai.responses.create(input=items, **fields).output_text


@needs_templates
@pytest.mark.parametrize(
    ("template", "script"),
    [
        (
            "qwen2.5",
            '<tool_call>\n{"name": "note", "arguments": '
            '{"input": "+é \\"a\\"\\n+b\\n"}}\n</tool_call>',
        ),
        (
            "qwen3-coder",
            "<tool_call>\n<function=note>\n<parameter=input>\n"
            '+é "a"\n+b\n\n</parameter>\n</function>\n</tool_call>',
        ),
    ],
    ids=["json", "xml"],
)
def test_a_custom_tools_call_streams_its_plain_input_and_is_taken_back(scripted, template, script):
    body = {
        "model": "m",
        "input": "Go.",
        "tools": [NOTE],
        "temperature": 0,
        "max_output_tokens": 99,
    }
    with scripted(template, "/v1/responses", body, script) as (server, prompt):
        assert "Lark grammar" in prompt
        events = list(server.openai.responses.create(**body, stream=True))
        (call,) = events[-1].response.output
        assert (call.type, call.name, call.input) == ("custom_tool_call", "note", '+é "a"\n+b\n')
        deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
        assert ("".join(deltas), len(deltas) > 3) == (call.input, True)
        assert server.openai.responses.create(**body).output[0].input == call.input
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Noted"}
        items = [{"role": "user", "content": "Go."}, call.model_dump(), result]
        tokens = server.http.post("/v1/responses/render", json=body | {"input": items}).json()
        replayed = server.runtime.model_info.vocabulary.text_of(tokens["token_ids"])
        assert replayed.index(script) < replayed.index("Noted")


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(**family("json_tools")), {"server.keep_alive_seconds": 0.02}) as running:
        yield running


def test_tools_that_arrive_later_leave_the_prompts_start_alone(server, monkeypatch):
    prompt, find = prompt_of(server, monkeypatch), {"name": "find", "input_schema": {}}
    ask = [{"role": "user", "content": "Go."}]
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "get_tide"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
    later = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"max_tokens": 1, "tools": [find, TIDE | {"input_schema": PORT, "defer_loading": True}]}
    server.http.post("/v1/messages", json=body | {"messages": ask}).raise_for_status()
    first = prompt()
    server.http.post("/v1/messages", json=body | {"messages": ask + later}).raise_for_status()
    assert "get_tide" not in first
    assert '"port"' in prompt().removeprefix(first)
    assert prompt().startswith(first)


def test_codexs_tools_among_its_items_and_its_own_tool_search(server, monkeypatch):
    query = {"type": "object", "properties": {"query": {"enum": ["sea"]}}, "required": ["query"]}
    search = {"type": "tool_search", "execution": "client", "parameters": query}
    items = [{"type": "additional_tools", "role": "developer", "tools": [search]}]
    items.append({"role": "user", "content": "Go."})
    fields = {"model": "m", "tool_choice": "required", "parallel_tool_calls": False}
    fields["extra_body"] = {"chat_template_kwargs": {"lead": "<think></think>"}, "seed": 0}
    prompt = prompt_of(server, monkeypatch)
    with server.openai.responses.stream(input=items, **fields) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"query": "sea"},
    )
    first = prompt().removesuffix("<think></think>")
    found = SEA | {"tools": [{"type": "function", "name": "now"}]}
    items += [call, {"type": "tool_search_output", "call_id": call.call_id, "tools": [found]}]
    fields["tool_choice"] = {"type": "function", "name": "now"}
    (call,) = server.openai.responses.create(input=items, **fields).output
    assert (call.namespace, call.name, call.arguments) == ("mcp__sea", "now", "{}")
    assert prompt().startswith(first)
    assert "mcp__sea__now" in prompt()


def with_format(**form):
    return {"tools": [{"type": "web_search"}, NOTE | {"format": {"type": "grammar"} | form}]}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice.type",
            "web_search",
        ),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            "tool_choice",
            "needs tools",
        ),
        ({"tools": [{"type": "functoin"}]}, "tools[0].type", "functoin"),
        ({"tools": [{"type": "web_search"}, SEA, SEA]}, "tools[2].tools[0].name", "twice"),
        (with_format(syntax="lark", definition="start: missing"), "tools[1].format", "missing"),
        (with_format(syntax="lark", definition="start: %json {}"), "tools[1].format", "%json"),
        (with_format(syntax="regex", definition="(?=a)"), "tools[1].format", "regex"),
        (with_format(syntax="peg", definition=""), "tools[1].format.syntax", "lark"),
    ],
    ids=str,
)
def test_demands_that_cannot_be_met_are_refused_by_name(server, fields, param, named):
    response = server.http.post("/v1/responses", json={"input": "Go."} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert named in error["message"]


def test_a_hint_is_logged_once(server, caplog):
    dropped.cache_clear()
    body = {"input": "Go.", "max_output_tokens": 1, "text": {"verbosity": "low"}}
    with caplog.at_level("INFO", "stepfuse"):
        for _ in range(2):
            server.http.post("/v1/responses", json=body).raise_for_status()
    assert sum("hint=verbosity" in line for line in caplog.messages) == 1


def test_each_protocol_sends_its_own_events_while_a_prompt_is_read(server, monkeypatch):
    engine = engine_of(server.runtime)
    step = engine.run_round

    def slow_to_begin(messages):
        time.sleep(0.3 * any(isinstance(message, Step) for _, message in messages))
        return step(messages)

    monkeypatch.setattr(engine, "run_round", slow_to_begin)
    ask, fields = [{"role": "user", "content": "Go."}], {"model": "m", "extra_body": {"seed": 1}}
    text = server.http.post(
        "/v1/messages", json={"messages": ask, "max_tokens": 1, "stream": True}
    ).text
    assert text.index('event: ping\ndata: {"type":"ping"}') < text.index("content_block_start")
    keyed = {"input": ask, "max_output_tokens": 2, "stream": True}
    paused, replayed = (
        server.http.post("/v1/responses", json=keyed, headers={"Idempotency-Key": "k"}).text
        for _ in range(2)
    )
    numbered = r'id: ([\d.]+)\n.*\n.*?"sequence_number":(\d+)'
    assert paused.count("event: response.in_progress") > 1
    assert re.findall(numbered, paused) == re.findall(numbered, replayed) != []
    with server.anthropic().messages.stream(messages=ask, max_tokens=1, **fields) as stream:
        assert stream.get_final_message().usage.output_tokens == 1
    with server.openai.responses.stream(input=ask, max_output_tokens=1, **fields) as stream:
        events = list(stream)
    assert [event.type for event in events[:4]] == [
        "response.created",
        *["response.in_progress"] * 3,
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with server.openai.chat.completions.stream(messages=ask, max_tokens=1, **fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert [chunk.choices[0].delta.content for chunk in chunks[:3]] == ["", None, None]
