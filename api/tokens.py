"""Routes that count, encode and decode text without generating any."""

from functools import cache, partial
from typing import Any

import anyio
from msgspec import Struct
from msgspec.structs import replace

from stepfuse.actors.checks import checked
from stepfuse.actors.inputs.prompts import check_ids
from stepfuse.actors.inputs.totals import check_tokens
from stepfuse.actors.limits import max_characters
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Request
from stepfuse.api.anthropic import decoding
from stepfuse.api.http.bodies import (
    check_generation_prompt,
    fields_in,
    on_body,
    reasoning_budget,
)
from stepfuse.api.http.known import SAMPLING
from stepfuse.api.http.renaming import renamed
from stepfuse.api.http.replies import Decode
from stepfuse.api.http.targets import Target
from stepfuse.config.errors import loggable_refusal

# So that a chat's body can be counted as it is.
_AFTER_THE_PROMPT = (*SAMPLING, "n", "stop", "stream", "max_tokens", "max_completion_tokens")
_MOST_TO_DECODE = 2**19


class _Text(Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    """llama.cpp's name for the same."""
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    documents: list[Any] | None = None
    reasoning_effort: str | None = None
    return_token_strs: bool = False


class _Tokens(Struct):
    tokens: list[int]
    model: str | None = None


async def tokenize(raw: bytes, runtime: Runtime, target: Target) -> dict[str, Any]:
    served = {*_Text.__struct_fields__, *_AFTER_THE_PROMPT}
    body = await on_body(lambda raw: checked(fields_in(raw, served), _Text), raw)
    name = "add_special" if body.add_special_tokens is None else "add_special_tokens"
    framed = getattr(body, name)
    if body.add_special not in (None, framed):
        raise loggable_refusal("add_special contradicts add_special_tokens", "add_special")
    if framed and body.messages is not None:
        raise loggable_refusal(f"{name}: a chat template writes its own", name)
    check_generation_prompt(body.add_generation_prompt, body.continue_final_message)
    reasoning_budget(effort := body.reasoning_effort, "reasoning_effort")
    request = Request(
        model=body.model,
        prompt=body.prompt,
        messages=body.messages,
        tools=body.tools,
        tool_choice=body.tool_choice,
        chat_template_kwargs=target.template_variables(effort, body.chat_template_kwargs),
        documents=body.documents,
        continue_final_message=body.continue_final_message,
    )
    tokens, model = await runtime.tokenize(request, framed is not False), target.model
    spell = cache(lambda token: model.vocabulary.spellings[token].decode(errors="backslashreplace"))
    names = None
    if body.return_token_strs:
        names = await anyio.to_thread.run_sync(lambda: [spell(token) for token in tokens])
    context = model.max_context
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}


async def detokenize(raw: bytes, _: Runtime, target: Target) -> dict[str, Any]:
    return {"prompt": await on_body(partial(_detokenized, target), raw)}


def _detokenized(target: Target, raw: bytes) -> str:
    body, model = checked(fields_in(raw, _Tokens.__struct_fields__), _Tokens), target.model
    if len(body.tokens) > (most := max(_MOST_TO_DECODE, model.max_context)):
        raise loggable_refusal(f"tokens: a request has at most {most}", "tokens")
    check_ids(body.tokens, model, "tokens")
    size = sum(len(model.vocabulary.spellings[token]) for token in body.tokens)
    if size > (most := 4 * max_characters(model.max_context)):
        raise loggable_refusal(f"tokens: their text has over {most} bytes", "tokens")
    return model.vocabulary.text_of(body.tokens)


async def count_tokens(raw: bytes, runtime: Runtime, target: Target) -> dict[str, Any]:
    request, _, _, names = await on_body(lambda raw: decoding.decode(raw, target), raw)
    assert request.messages
    # Agents count histories that end in a whole reply, from which no other could go on.
    if any(map(request.messages[-1].get, ("tool_calls", "reasoning_content"))):
        request = replace(request, continue_final_message=False)
    with renamed(names):
        return {"input_tokens": len(await runtime.tokenize(request, True))}


async def render(decode: Decode, raw: bytes, runtime: Runtime, target: Target) -> Any:
    """vllm-router routes a request by its prompt's tokens, which it asks a worker for."""
    exchange = await on_body(lambda raw: decode(raw, "", target), raw)
    prompts, total = [], 0
    with renamed(exchange.names):
        for request in exchange.requests:
            tokens = await runtime.tokenize(request, True)
            check_tokens(total := total + len(tokens), target.model.max_context, "prompt")
            prompts.append({"token_ids": tokens})
    return prompts if exchange.kind == "text_completion" else prompts[0]
