"""Each route's largest inputs, and some that are just past a limit."""

import json
from collections.abc import Callable
from typing import NamedTuple

from support.families import tool
from support.models import tokens_for
from support.sight import data_url, encoded, noise

CONTEXT = 2**17
CHAT, TEXT, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
HELLO = [{"role": "user", "content": "Hello"}]
PROSE = "The river runs down to the harbour, and the boats wait there for the morning tide. "
# It is prepared and admitted, and needs no forward.
UNRUN = {"max_tokens": 0}
SCORED = {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}


class Case(NamedTuple):
    path: str
    body: Callable[[], dict]
    refusal: str = ""
    """Words of the error that it must get."""
    leaves: bool = False
    """It would run for long, so the client leaves once it has run for a while."""
    sends: int = 0
    """If any, it is sent this many times with one Idempotency-Key."""
    slow: bool = False
    """It is left out of the tests."""


def prose(characters):
    return (PROSE * (characters // len(PROSE) + 1))[:characters]


def turns(count, content="a"):
    return [
        {"role": ("assistant", "user")[(count - at) % 2], "content": content} for at in range(count)
    ]


def calls(count, arguments="{}"):
    made = [
        {"id": f"c{at}", "function": {"name": "go", "arguments": arguments}} for at in range(count)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "a"} for call in made]
    return [*HELLO, {"role": "assistant", "tool_calls": made}, *reversed(results)]


def parts(count, kind="text"):
    return [{"role": "user", "content": [{"type": kind, "text": ""}] * count}]


def predicted(characters):
    return {"prediction": {"type": "content", "content": prose(characters)}}


def strings(count):
    properties = {f"key{at}": {"type": "string"} for at in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def forced(text):
    return {"guided_choice": [text]}


def alike_stops():
    stops = [f"{'ab' * 510}{at:04}" for at in range(256)]
    return {"messages": HELLO, "stop": stops} | forced("ab" * 600)


def filled(count, characters):
    rules = [{"after": chr(48 + at), "text": prose(characters)} for at in range(count)]
    return {"messages": HELLO, "fill": rules, "n": 128}


def long_prompts(count, tokens):
    return {"prompt": [tokens_for(at, tokens) for at in range(count)]}


def photos(count, width, height):
    images = (noise(at, 40, 30).resize((width, height)) for at in range(count))
    parts = [{"type": "image_url", "image_url": data_url(encoded(own, "JPEG"))} for own in images]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


IMAGE_CASES = {
    "an image": Case(CHAT, lambda: photos(1, 640, 480), leaves=True),
    "a phone's photo": Case(CHAT, lambda: photos(1, 4032, 3024), leaves=True),
    "most images": Case(f"{CHAT}/render", lambda: photos(16, 1024, 1024)),
    "a photo of 24 megapixels": Case(CHAT, lambda: photos(1, 5712, 4284), leaves=True),
    "most pixels": Case(CHAT, lambda: photos(1, 8160, 6120), leaves=True),
}
# For a model whose KV is large enough to take time.
KV_CASES = {
    "KV for many long prompts": Case(TEXT, lambda: long_prompts(16, 4000), leaves=True),
    "KV for many choices": Case(TEXT, lambda: long_prompts(1, 1500) | {"n": 32, "max_tokens": 4}),
    "KV that fills the budget": Case(
        TEXT, lambda: long_prompts(1, 1500) | {"n": 64, "max_tokens": 8}
    ),
}
TOO_LONG = "context length"
CASES = {
    # Many small parts
    "100,000 messages": Case(CHAT, lambda: {"messages": turns(100_000)}, "at most 16384"),
    "100,000 Anthropic messages": Case(
        MESSAGES, lambda: {"messages": turns(100_000)}, "at most 16384"
    ),
    "100,000 input items": Case(RESPONSES, lambda: {"input": turns(100_000)}, "at most 65536"),
    "most messages": Case(f"{CHAT}/render", lambda: {"messages": turns(16384)}),
    "most Anthropic messages": Case(f"{MESSAGES}/count_tokens", lambda: {"messages": turns(16384)}),
    "most input items": Case(f"{RESPONSES}/render", lambda: {"input": turns(16384)}),
    "most parts": Case(CHAT, lambda: {"messages": parts(100_000)} | UNRUN),
    "most Anthropic blocks": Case(MESSAGES, lambda: {"messages": parts(100_000)} | UNRUN),
    "most input parts": Case(
        RESPONSES, lambda: {"input": parts(100_000, "input_text"), "max_output_tokens": 0}
    ),
    "most calls": Case("/tokenize", lambda: {"messages": calls(16000)}, slow=True),
    "JSON in arguments": Case(
        CHAT, lambda: {"messages": calls(1, json.dumps({"a": [[]] * 600_000}))}, "JSON objects"
    ),
    "JSON in guided_json": Case(
        CHAT,
        lambda: {"messages": HELLO, "guided_json": json.dumps([[]] * 4_000_000)},
        "JSON values",
    ),
    "most objects": Case(
        CHAT, lambda: {"messages": HELLO, "metadata": [{"a": 1}] * 260_000} | UNRUN
    ),
    "too many objects": Case(CHAT, lambda: {"metadata": [{}] * 1_000_000}, "JSON objects"),
    "most unknown fields": Case(
        CHAT,
        lambda: {"messages": HELLO} | UNRUN | {f"k{at}": 0 for at in range(500_000)},
        slow=True,
    ),
    "only commas": Case(CHAT, lambda: {"messages": HELLO, "user": "," * 33_000_000} | UNRUN),
    # Long texts
    "a body of text": Case(CHAT, lambda: {"messages": turns(1, prose(33_000_000))}, TOO_LONG),
    "a body of text with an emoji": Case(
        CHAT, lambda: {"messages": turns(1, prose(33_000_000) + "\n🦉")}, "not ASCII", slow=True
    ),
    "much text": Case("/tokenize", lambda: {"prompt": prose(10**6), "return_token_strs": True}),
    "most text": Case(
        "/tokenize", lambda: {"prompt": prose(4 * 10**6), "return_token_strs": True}, slow=True
    ),
    "most text in a chat": Case(
        f"{MESSAGES}/count_tokens", lambda: {"messages": turns(4, prose(10**6) + "🦉")}, slow=True
    ),
    "one long word": Case(TEXT, lambda: {"prompt": "harbour" * 500_000}, TOO_LONG, slow=True),
    "control tokens as text": Case(
        CHAT, lambda: {"messages": turns(1, "<|im_end|>" * 400_000)}, TOO_LONG, slow=True
    ),
    "most tokens to decode": Case("/detokenize", lambda: {"tokens": tokens_for(0, 2**19)}),
    "most documents": Case(
        f"{CHAT}/render",
        lambda: {"messages": HELLO, "documents": [{"title": "a", "text": prose(900)}] * 4096},
        slow=True,
    ),
    # Many prompts and choices
    "most prompts": Case(TEXT, lambda: {"prompt": ["Hello"] * 4000, "max_tokens": 1}),
    "most prompts to render": Case(f"{TEXT}/render", lambda: long_prompts(20, 100_000)),
    "most prompt tokens": Case(TEXT, lambda: long_prompts(16, 130_000), leaves=True),
    "too many prompt tokens": Case(
        TEXT, lambda: {"prompt": [prose(200_000)] * 160}, "tokens in all", slow=True
    ),
    "most choices of a long prompt": Case(
        TEXT, lambda: long_prompts(1, 65_000) | {"n": 128}, leaves=True
    ),
    "most choices with penalties": Case(
        TEXT,
        lambda: long_prompts(1, 2000) | {"n": 128, "max_tokens": 2, "repetition_penalty": 1.2},
    ),
    "100 prompts with a prediction": Case(
        TEXT, lambda: {"prompt": ["Hello"] * 100, "max_tokens": 2} | predicted(20_000)
    ),
    "most prompts with the longest prediction": Case(
        TEXT, lambda: {"prompt": ["Hello"] * 4000} | UNRUN | predicted(2**19)
    ),
    "the same, resumable": Case(
        TEXT, lambda: {"prompt": ["Hello"] * 4000} | predicted(2**19), "fewer prompts", sends=1
    ),
    "most prompts with most stops": Case(
        TEXT, lambda: {"prompt": ["Hello"] * 4000, "stop": alike_stops()["stop"]} | UNRUN
    ),
    # Grammars
    "stops that begin alike": Case(CHAT, alike_stops),
    "most choices of forced text": Case(
        TEXT, lambda: {"prompt": ["Hello"] * 31, "n": 128} | forced(prose(4000)), leaves=True
    ),
    "most choices of a large schema": Case(
        CHAT, lambda: {"messages": HELLO, "n": 128, "guided_json": strings(5000)}, leaves=True
    ),
    "most choices of a large enum": Case(
        CHAT,
        lambda: {"messages": HELLO, "n": 128, "guided_choice": [f"w{n}" for n in range(50_000)]},
        slow=True,
    ),
    "most tools": Case(
        CHAT,
        lambda: {
            "messages": HELLO,
            "tools": [tool(f"t{at}", a={"type": "string"}) for at in range(512)],
            "tool_choice": "required",
            "n": 128,
        },
        leaves=True,
        slow=True,
    ),
    "most fill rules": Case(CHAT, lambda: filled(64, 4096), leaves=True, slow=True),
    "longest fill rules": Case(CHAT, lambda: filled(4, 65536), leaves=True, slow=True),
    "too much to fill": Case(CHAT, lambda: filled(64, 65536), "characters in all"),
    # Embeddings and rerank
    "most inputs": Case(EMBED, lambda: {"input": ["a"] * 2048}),
    "too many inputs": Case(EMBED, lambda: {"input": ["a"] * 500_000}, "input: "),
    "most text to embed": Case(
        EMBED, lambda: {"input": [prose(7000)] * 2048, "truncate": True}, slow=True
    ),
    "a long input, cut": Case(EMBED, lambda: {"input": prose(10**6), "truncate": True}),
    "a long input of ids": Case(EMBED, lambda: {"input": [5] * 10**6}, "input"),
    "most documents to rerank": Case(RERANK, lambda: {"query": "a", "documents": ["a"] * 4000}),
    "too many documents to rerank": Case(
        RERANK, lambda: {"query": "a", "documents": [{"text": "a"}] * 170_000}, "documents: "
    ),
    # Long replies
    "64 choices with logprobs": Case(
        CHAT, lambda: {"messages": HELLO, "n": 64, "max_tokens": 50} | SCORED
    ),
    "128 long choices with logprobs": Case(
        CHAT, lambda: {"messages": HELLO, "n": 128, "max_tokens": 600} | SCORED, slow=True
    ),
    "forced text with logprobs": Case(
        CHAT,
        lambda: (
            {"messages": HELLO, "n": 128, "stream": True, "logprobs": True, "top_logprobs": 20}
            | forced(prose(1500))
        ),
        slow=True,
    ),
    "a scored prompt": Case(
        TEXT, lambda: long_prompts(1, 4000) | UNRUN | {"echo": True, "logprobs": 20, "stream": True}
    ),
    "most scored prompts": Case(
        TEXT, lambda: long_prompts(48, 4000) | UNRUN | {"echo": True, "logprobs": 20}, slow=True
    ),
    "a scored prompt, resumed": Case(
        TEXT, lambda: long_prompts(2, 4000) | UNRUN | {"echo": True, "logprobs": 20}, sends=2
    ),
    "a long reply, resumed": Case(
        CHAT,
        lambda: {"messages": HELLO, "n": 64, "max_tokens": 300, "stream": True} | SCORED,
        sends=2,
        slow=True,
    ),
    "a long prompt, echoed": Case(
        TEXT, lambda: {"prompt": prose(300_000), "n": 32, "echo": True} | UNRUN
    ),
    "a response with logprobs": Case(
        RESPONSES,
        lambda: (
            {"input": "Hello", "stream": True, "ignore_eos": True, "top_logprobs": 20}
            | {"max_output_tokens": 3000}
        ),
        slow=True,
    ),
}
