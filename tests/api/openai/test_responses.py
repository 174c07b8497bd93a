"""`/v1/responses`, through the official client."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response

from support.agents import FETCH, READ, prompt_of, thinker
from support.serving import serving
from support.sight import data_url, encoded, noise, write_qwen

PLAIN = {"model": "m", "temperature": 0, "max_output_tokens": 12, "reasoning": {"effort": "none"}}
TOOLS = [
    {
        "type": "function",
        "name": "read",
        "description": "Reads",
        "parameters": READ,
        "strict": False,
    },
    {"type": "function", "name": "fetch", "parameters": FETCH, "strict": False},
]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(**thinker())) as running:
        yield running


def both(server, **fields):
    """The whole reply, and the events of a streamed one, which must add up to the same."""
    whole = server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [item.id for item in done] == [item.id for item in events[-1].response.output]

    def said(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    for at, item in enumerate(done):
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.output_index == at]
        assert "".join(deltas) == said(item) == said(whole.output[at])
    assert events[-1].type == f"response.{whole.status}"
    return whole, [event.type.removeprefix("response.") for event in events]


def test_text_equals_that_of_chat(server):
    whole, kinds = both(server, input="Hello", instructions="Be brief.", **PLAIN)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = server.openai.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=12, reasoning_effort="none"
    )
    assert whole.output_text == chat.choices[0].message.content != ""
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert list(dict.fromkeys(kinds)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    Response.model_validate(server.http.post("/v1/responses", json=PLAIN | {"input": "a"}).json())


def test_an_agent_s_turn_is_replayed_and_ends_in_a_call(server, monkeypatch):
    prompt = prompt_of(server, monkeypatch)
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "A1"}]},
        {"role": "user", "content": "A2"},
        {
            "type": "reasoning",
            "id": "rs",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "A3"}],
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "A4"}],
        },
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path": "A5"}'},
        {"type": "function_call", "call_id": "c2", "name": "read", "arguments": '{"path": "A6"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "A7"},
        {
            "type": "function_call_output",
            "call_id": "c2",
            "output": [{"type": "input_text", "text": "A8"}],
        },
    ]
    whole, _ = both(
        server,
        model="m",
        instructions="A0",
        input=items,
        tools=TOOLS,
        tool_choice={"type": "function", "name": "read"},
        parallel_tool_calls=False,
        reasoning={"effort": "minimal", "summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        temperature=0,
    )
    places = [prompt().index(f"A{at}") for at in range(9)]
    assert (places, prompt().count("<|im_start|>assistant")) == (sorted(places), 2)
    assert [item.type for item in whole.output] == ["reasoning", "function_call"]
    jsonschema.validate(json.loads(whole.output[1].arguments), READ)
    assert whole.status == "completed"
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens <= 257
    again = [*items, *whole.output, {"role": "user", "content": "Go on"}]
    assert server.openai.responses.create(input=again, tools=TOOLS, **PLAIN).output
    assert whole.output[0].content[0].text[-8:] in prompt()


def test_text_after_a_call_leaves_the_call_beside_its_result(server, monkeypatch):
    prompt = prompt_of(server, monkeypatch)
    items = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "one"},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "two"}]},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ]
    server.openai.responses.create(model="m", input=items, max_output_tokens=1)
    assert "one\ntwo" in prompt()


def test_structured_output_is_parsed_by_the_stream_helper(server):
    class Lamp(pydantic.BaseModel):
        lit: bool

    options = PLAIN | {"max_output_tokens": 40}
    with server.openai.responses.stream(input="?", text_format=Lamp, **options) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Lamp)


def test_logprobs(server):
    whole = server.openai.responses.create(input="Hello", top_logprobs=2, **PLAIN)
    assert [len(entry.top_logprobs) for entry in whole.output[0].content[0].logprobs] == [2] * 12


def test_an_image_gives_what_it_does_in_the_other_protocols(tmp_path):
    url = data_url(encoded(noise(0, 84, 56)))
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    options = {"model": "m", "max_tokens": 12, "extra_body": {"temperature": 0}}
    with serving(write_qwen(tmp_path, "qwen2_vl")) as server:
        got = server.openai.responses.create(input=[{"role": "user", "content": parts}], **PLAIN)
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        chat = server.openai.chat.completions.create(messages=messages, **options)
        messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        message = server.anthropic().messages.create(messages=messages, **options)
        counted = server.anthropic().messages.count_tokens(model="m", messages=messages)
        assert server.metric("encoded_pictures_total") == 1
    assert got.output_text == chat.choices[0].message.content == message.content[0].text
    assert counted.input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["file_search_call.results"]}, "include[0]"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        (
            {"tools": [TOOLS[0] | {"parameters": {"not": {}}, "strict": True}]},
            "tools[0].parameters",
        ),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        (
            {"instructions": "a", "input": [{"role": "user", "content": [{"type": "input_text"}]}]},
            "input[0].content[0].text",
        ),
        ({"input": []}, "input"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"verbosity": "terse"}}, "text.verbosity"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ],
)
def test_a_refusal_names_this_protocol_s_field(server, fields, param):
    response = server.http.post("/v1/responses", json={"input": "a", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(param)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "a", "reasoning": {"effort": "none"}, "max_output_tokens": 9}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9}),
    ],
)
def test_a_keyed_stream_resumes_after_any_event(server, path, body):
    def events(**headers):
        headers["Idempotency-Key"] = path
        text = server.http.post(path, json=body | {"stream": True}, headers=headers).text
        return text.replace(": keep-alive\n", "").split("\n\n")[:-1]

    def said(event):  # the last ones count the cached tokens
        return event.partition('"usage"')[0]

    first = events()
    assert len(first) > 5
    for at, event in enumerate(first):
        rest = events(**{"Last-Event-ID": event.split("\n")[0].removeprefix("id: ")})
        assert list(map(said, rest)) == list(map(said, first[at + 1 :] or first[-1:]))


def test_a_stream_that_is_cut_short_raises_in_the_client(tiny):
    with (
        serving(tiny()) as server,
        server.openai.responses.stream(
            model="m", input="a", extra_body={"ignore_eos": True}
        ) as stream,
    ):
        server.portal.call(server.runtime.stop, "it is over")
        with pytest.raises(openai.APIError, match="it is over"):
            list(stream)
