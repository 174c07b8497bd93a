"""SmolLM2-135M-Instruct: parity with mlx-lm, and requests that have broken other servers."""

import json
import math
from functools import partial
from typing import Literal

import jsonschema
import mlx_lm
import pydantic
import pytest

from stepfuse import Request
from stepfuse.runtime.models.files import locate
from support.hub import real
from support.models import SMOL, stock
from support.serving import outside_data, serving


@pytest.fixture(scope="module")
def server():
    with serving(real(SMOL), {"composition.preset": "auto"}) as running:
        yield running


@pytest.mark.parametrize(
    "question", ["What is the capital of France?", "Write a poem about 🦉 in Czech."]
)
def test_greedy_tokens_equal_mlx_lms(server, question):
    messages = [{"role": "user", "content": question}]
    tokenizer = mlx_lm.utils.load_tokenizer(locate(SMOL))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    theirs = [
        step.token for step in mlx_lm.stream_generate(stock(locate(SMOL)), tokenizer, prompt, 48)
    ]
    theirs = [token for token in theirs if token not in tokenizer.eos_token_ids]
    ours = server.portal.call(
        server.runtime.generate, Request(messages=messages, temperature=0, max_tokens=48)
    )
    assert (list(ours.tokens), ours.text) == (theirs, tokenizer.decode(theirs))


class Reply:
    def __init__(self, server, case, **changes):
        self.again = lambda **changes: Reply(server, case, **changes)
        self.body = case["body"] | changes
        response = server.http.post(case["path"], json=self.body)
        self.status = response.status_code
        if "event-stream" in response.headers["content-type"]:
            lines = response.text.splitlines()
            self.parts = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        else:
            self.parts = [response.json()]
        self.error, self.usage = self.parts[-1].get("error"), self.parts[-1].get("usage")
        self.choices = [choice for part in self.parts for choice in part.get("choices", ())]
        self.messages = [
            choice.get("message") or choice.get("delta") or {} for choice in self.choices
        ]
        pairs = zip(self.choices, self.messages, strict=True)
        self.texts = [
            choice.get("text") or message.get("content") or "" for choice, message in pairs
        ]
        self.text = "".join(self.texts)
        if self.choices:
            self.finish, self.logprobs = (
                self.choices[-1]["finish_reason"],
                self.choices[0]["logprobs"],
            )
        if self.usage:
            self.made, self.read = self.usage["completion_tokens"], self.usage["prompt_tokens"]

    def valid(self):
        jsonschema.validate(
            json.loads(self.text), self.body["response_format"]["json_schema"]["schema"]
        )
        return self.finish == "stop"


def chat_logprobs_hold(r):
    entries = r.logprobs["content"]
    joined = b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
    sound = all(-math.inf < e["logprob"] <= 0 and len(e["top_logprobs"]) == 3 for e in entries)
    return len(entries) == 4 and sound and joined == r.text


def echo_holds(r):
    sizes = {len(r.logprobs[key]) for key in ("tokens", "token_logprobs", "text_offset")}
    nulls = [at for at, value in enumerate(r.logprobs["token_logprobs"]) if value is None]
    return r.text.startswith(r.body["prompt"]) and sizes == {r.read + 1} and nulls == [0]


def cached_prompt_holds(r):
    again = r.again()
    gap = abs(again.logprobs["token_logprobs"][0] - r.logprobs["token_logprobs"][0])
    return (r.made, again.made, again.read) == (1, 1, r.read) and gap < 0.25


def named_tool_holds(r):
    calls = [call for message in r.messages for call in message.get("tool_calls", ())]
    arguments = json.loads("".join(call["function"]["arguments"] for call in calls))
    opening = calls[0]["id"] and calls[0]["function"]["name"] == "set_lamp"
    sound = {call["index"] for call in calls} == {0} and not r.text
    return opening and sound and arguments in ({"state": "on"}, {"state": "off"})


def events_are_in_order(r):
    kinds = [part["type"].removeprefix("response.") for part in r.parts]
    before = set(kinds[: kinds.index("output_text.delta")])
    ends = kinds[0] == "created" and kinds[-1] in ("completed", "incomplete")
    return ends and {"output_item.added", "content_part.added"} <= before


EXPECTED = {
    "responses-event-order": events_are_in_order,
    "utf8-split-stream": lambda r: "\ufffd" not in r.text and json.loads(r.text) == {"s": "🦉鬱ř"},
    "leading-space-kept": lambda r: r.text == " river river",
    "stop-across-tokens": lambda r: (r.text, r.finish) == (" riv", "stop"),
    "stop-in-draft-run": lambda r: (r.text, r.finish) == (" rive", "stop") and r.made <= 3,
    "eos-ends-silently": lambda r: (r.text, r.finish) == ("", "stop") and r.made <= 1,
    "usage-chunk-shape": lambda r: (
        not any(part["usage"] for part in r.parts[:-1])
        and (r.parts[-1]["choices"], r.made, r.usage["total_tokens"]) == ([], 6, r.read + 6)
    ),
    "max-completion-tokens": lambda r: (r.made, r.finish) == (5, "length"),
    "null-fields": lambda r: len(r.choices) == 1 and r.made <= 8,
    "developer-role": lambda r: r.read == 22,
    "no-extra-bos": lambda r: r.read == 32,
    "chat-logprobs-shape": chat_logprobs_hold,
    "echo-prompt-logprobs": echo_holds,
    "n-choices-differ": lambda r: (
        [c["index"] for c in r.choices] == [0, 1, 2] and len(set(r.texts)) > 1 and r.made == 48
    ),
    "seed-repeats": lambda r: r.text == r.again().text == r.again().text != r.again(seed=908).text,
    "whole-prompt-cached": cached_prompt_holds,
    "image-to-text-model": lambda r: r.status == 400 and "image" in r.error["message"],
    "overflow-while-streaming": lambda r: (
        (r.status, r.error["code"]) == (400, "context_length_exceeded")
    ),
    "schema-whitespace-bounded": Reply.valid,
    "schema-recursive-ref": Reply.valid,
    "schema-many-optional": lambda r: r.text.startswith("{") and (r.finish != "stop" or r.valid()),
    "schema-length-limits": lambda r: r.text.startswith("{") and (r.finish != "stop" or r.valid()),
    "schema-type-list": Reply.valid,
    "schema-integer-range": Reply.valid,
    "null-content-tool-history": lambda r: r.read >= 100,
    "named-tool-streamed": named_tool_holds,
}


@pytest.mark.parametrize("name", list(EXPECTED))
def test_reported_faults(server, name):
    cases = {case["id"]: case for case in outside_data("requests.jsonl")}
    assert cases.keys() == EXPECTED.keys()
    case = cases[name]
    reply = Reply(server, case)
    assert EXPECTED[name](reply), (case["expect"], reply.parts)


class Pet(pydantic.BaseModel):
    name: str
    species: Literal["cat", "dog"]
    legs: int


def test_the_official_clients_parse(server):
    messages = [{"role": "user", "content": "Rex is a dog with 4 legs. Describe him in JSON."}]
    reply = server.openai.chat.completions.parse(
        model="m", messages=messages, response_format=Pet, temperature=0
    )
    assert reply.choices[0].message.parsed == Pet(name="Rex", species="dog", legs=4)
    assert reply.usage.execution["steps"] < reply.usage.completion_tokens


def test_a_two_turn_tool_loop(server):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": "m", "tools": tools, "temperature": 0, "max_tokens": 40}
    with server.openai.chat.completions.stream(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **options
    ) as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is foggy and 7 degrees."}
    second = server.openai.chat.completions.create(
        messages=[*messages, first.message, result], **options
    )
    assert "fog" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 100


def test_a_two_turn_tool_loop_in_the_other_protocols(server):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    asked = {"role": "user", "content": "What is the weather in Paris?"}
    weather = "It is foggy and 7 degrees."

    tools = [{"type": "function", "name": "get_weather", "parameters": city}]
    create = partial(
        server.openai.responses.create, tools=tools, temperature=0, max_output_tokens=40
    )
    (call,) = create(input=[asked], tool_choice="required", parallel_tool_calls=False).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather}
    said = create(input=[asked, call, result]).output_text
    assert (json.loads(call.arguments), "fog" in said) == ({"city": "Paris"}, True)

    tools = [{"name": "get_weather", "input_schema": city}]
    options = {"model": "m", "tools": tools, "max_tokens": 40, "extra_body": {"temperature": 0}}
    create = partial(server.anthropic().messages.create, **options)
    (use,) = create(messages=[asked], tool_choice={"type": "tool", "name": "get_weather"}).content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": weather}
    turns = [asked, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert (use.input, create(messages=turns).content[0].text) == ({"city": "Paris"}, said)
