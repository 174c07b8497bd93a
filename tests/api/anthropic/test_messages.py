"""`/v1/messages` through the official client, and the routes that count and encode."""

import anthropic
import jsonschema
import pytest

from support.agents import FETCH, READ, prompt_of, thinker
from support.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
CACHED = {"cache_control": {"type": "ephemeral"}}
THOUGHT = {"type": "thinking", "thinking": "Let me see.", "signature": ""}
IMAGE = {"type": "image", "source": {"type": "base64"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
TOOLS = [
    {"name": "read", "description": "Reads", "input_schema": READ},
    {"name": "fetch", "input_schema": FETCH} | CACHED,
]


@pytest.fixture(scope="module")
def server(tiny, short_hits):
    with serving(
        tiny(**thinker()), {"sampling.temperature": 0, "model.max_context": 2000}
    ) as running:
        yield running


def both(server, **fields):
    """The whole reply, once a streamed one has been found to be the same."""
    client, fields = server.anthropic().messages, {"model": "m", "max_tokens": 12} | fields
    whole = client.create(**fields)
    with client.stream(**fields) as stream:
        streamed = stream.get_final_message()

    def said(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        usage = message.usage
        read = usage.input_tokens + usage.cache_read_input_tokens
        return blocks, message.stop_reason, message.stop_sequence, read, usage.output_tokens

    assert said(streamed) == said(whole)
    assert streamed.usage.cache_read_input_tokens == said(whole)[3] - 1
    return whole


def test_text_stops_and_a_reply_that_has_begun(server):
    whole = both(server, messages=HELLO, max_tokens=30)
    chat = server.openai.chat.completions.create(
        model="m", messages=HELLO, max_tokens=30, reasoning_effort="none"
    )
    text = whole.content[0].text
    assert (text, whole.stop_reason) == (chat.choices[0].message.content, "max_tokens")

    stop = next(each for each in text[4:] if each.isalpha() and each not in text[:4])
    stopped = both(server, messages=HELLO, max_tokens=30, stop_sequences=["§§", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text.partition(stop)[0]

    begun = both(server, messages=[*HELLO, {"role": "assistant", "content": "The river"}])
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nThe river"
    raw = server.openai.completions.create(model="m", prompt=prompt, max_tokens=12)
    assert begun.content[0].text == raw.choices[0].text


@pytest.mark.parametrize("budget", [1, 7])
def test_thinking_ends_at_its_budget(server, budget):
    thinking = {"type": "enabled", "budget_tokens": budget}
    whole = both(server, messages=HELLO, max_tokens=16, thinking=thinking)
    assert [block.type for block in whole.content] == ["thinking", "text"]
    assert whole.content[0].signature
    chat = server.openai.chat.completions.create(model="m", messages=HELLO, max_tokens=budget)
    assert whole.content[0].thinking == chat.choices[0].message.reasoning_content.strip()


def test_an_agent_s_turn_is_replayed_and_ends_in_a_call(server, monkeypatch):
    prompt = prompt_of(server, monkeypatch)
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "A2"},
    }
    said = [
        {"type": "thinking", "thinking": "A3", "signature": "s"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "A4"},
        {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "A5"}},
        {"type": "tool_use", "id": "t2", "name": "read", "input": {"path": "A6"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "A7"}]},
        {"type": "tool_result", "tool_use_id": "t2", "content": "A8", "is_error": True},
        {"type": "text", "text": "A9"} | CACHED,
    ]
    asked = {
        "system": [{"type": "text", "text": "A0"}, {"type": "text", "text": "A1"} | CACHED],
        "messages": [
            {"role": "user", "content": [document]},
            {"role": "assistant", "content": said},
            {"role": "user", "content": results},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "tool", "name": "read"},
        "thinking": {"type": "enabled", "budget_tokens": 4},
    }
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    extras = {"extra_body": {"context_management": edits}, "extra_query": {"beta": "true"}}
    whole = both(server, **asked, **extras, max_tokens=200, metadata={"user_id": "u"})
    places = [prompt().index(f"A{at}") for at in range(10)]
    assert (places, "Error:\nA8" in prompt()) == (sorted(places), True)
    assert [block.type for block in whole.content] == ["thinking", "tool_use"]
    assert whole.stop_reason == "tool_use"
    jsonschema.validate(whole.content[1].input, READ)
    counted = server.anthropic().messages.count_tokens(model="m", **asked).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert both(server, **asked | {"tool_choice": {"type": "auto"}}).content


def test_structured_output(server):
    form = {"type": "json_schema", "schema": {"enum": ["on", "off"]}}
    whole = both(server, messages=HELLO, output_config={"format": form})
    assert (whole.content[0].text in ('"on"', '"off"'), whole.stop_reason) == (True, "end_turn")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "audio"}]}]},
            "messages[0].content[0].type",
        ),
        (
            {
                "system": "a",
                "messages": [
                    {"role": "user", "content": [{"type": "image", "source": {"type": "base64"}}]}
                ],
            },
            "messages[0].content[0]: an image",
        ),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "messages"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "web"}],
                "tool_choice": {"type": "tool", "name": "web"},
            },
            "tools[0].type",
        ),
        (
            {"tools": [{"name": "a", "input_schema": {"not": {}}, "strict": True}]},
            "tools[0].input_schema",
        ),
        ({"messages": [*HELLO, {"role": "assistant", "content": [THOUGHT]}]}, "messages"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"system": [IMAGE]}, "system[0]: an image"),
        (
            {"messages": [{"role": "user", "content": [RESULT | {"content": [IMAGE]}]}]},
            "messages[0].content[0].content[0]: an image",
        ),
        (
            {"messages": [{"role": "user", "content": [RESULT, IMAGE]}]},
            "messages[0].content[1]: an image",
        ),
        ({"stop_sequences": [""]}, "stop_sequences[0]"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management"),
        ({"messages": [{"role": "user", "content": "a b " * 2000}]}, "prompt is too long"),
    ],
)
def test_a_refusal_has_this_protocol_s_shape_and_names(server, fields, named):
    response = server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1} | fields)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert body["error"]["message"].startswith(named)


def test_errors_raise_in_the_client(tiny):
    with serving(tiny()) as server:
        client = server.anthropic().messages
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.create(model="absent", messages=HELLO, max_tokens=1)
        with client.stream(
            model="m", messages=HELLO, max_tokens=9000, extra_body={"seed": 0}
        ) as stream:
            server.portal.call(server.runtime.stop, "it is over")
            with pytest.raises(anthropic.APIStatusError, match="it is over"):
                stream.get_final_message()


def test_a_prompt_past_the_context_is_still_counted(server):
    messages = [{"role": "user", "content": "a b " * 2000}]
    assert (
        server.anthropic().messages.count_tokens(model="m", messages=messages).input_tokens > 2000
    )


def test_a_history_that_ends_in_a_whole_reply_is_counted_with_its_thinking(server):
    def count(*blocks):
        messages = [*HELLO, {"role": "assistant", "content": list(blocks)}]
        return server.anthropic().messages.count_tokens(model="m", messages=messages).input_tokens

    call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    assert count(THOUGHT, call) > count(call)


@pytest.mark.parametrize("spm", [False, True])
def test_tokenize_and_detokenize_are_inverses(tiny, spm):
    text = "The 🦉 waits<|im_end|>"
    with serving(tiny(spm=spm)) as server:

        def post(path, **body):
            return server.http.post(path, json=body).json()

        framed = post("/tokenize", prompt=text)
        bare = post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
        assert framed["tokens"] == [0] * spm + bare["tokens"]
        assert bare["token_strs"][-1] == "<|im_end|>"
        assert post("/detokenize", tokens=bare["tokens"]) == {"prompt": text}
        used = post("/v1/completions", prompt=text, max_tokens=1)["usage"]
        assert framed["count"] == used["prompt_tokens"]
        used = post("/v1/chat/completions", messages=HELLO, max_tokens=1)["usage"]
        assert post("/tokenize", messages=HELLO)["count"] == used["prompt_tokens"]
        assert post("/tokenize", prompt=text, add_special=False)["tokens"] == bare["tokens"]
        assert post("/tokenize", prompt=text, add_special=True) == framed
        chat = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
        chat |= {"tool_choice": "none", "max_tokens": 1}
        used = post("/v1/chat/completions", **chat)["usage"]
        assert post("/tokenize", **chat)["count"] == used["prompt_tokens"]
        assert post("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
        assert post("/detokenize", tokens=[500])["error"]["param"] == "tokens"
        assert post("/tokenize")["error"]["param"] == "prompt"
