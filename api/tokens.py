"""Routes that count, encode and decode text without generating any."""

from typing import Any

import anyio
from msgspec import Struct
from msgspec.structs import replace

from stepfuse.actors.checks import checked
from stepfuse.actors.inputs.prompts import check_ids
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Request
from stepfuse.api.anthropic import decoding
from stepfuse.api.http.bodies import (
    check_generation_prompt,
    check_model,
    fields_in,
    reasoning_budget,
    template_variables,
)
from stepfuse.api.http.known import SAMPLING
from stepfuse.api.http.renaming import renamed
from stepfuse.api.http.replies import Decode
from stepfuse.config.errors import RequestError

# So that a chat's body can be counted as it is.
_AFTER_THE_PROMPT = (*SAMPLING, "n", "stop", "stream", "max_tokens", "max_completion_tokens")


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


async def tokenize(raw: bytes, runtime: Runtime) -> dict[str, Any]:
    body = checked(fields_in(raw, {*_Text.__struct_fields__, *_AFTER_THE_PROMPT}), _Text)
    check_model(body.model, runtime)
    name = "add_special" if body.add_special_tokens is None else "add_special_tokens"
    framed = getattr(body, name)
    if body.add_special not in (None, framed):
        raise RequestError("add_special contradicts add_special_tokens", "add_special")
    if framed and body.messages is not None:
        raise RequestError(f"{name}: a chat template writes its own", name)
    check_generation_prompt(body.add_generation_prompt, body.continue_final_message)
    reasoning_budget(effort := body.reasoning_effort, "reasoning_effort")
    request = Request(
        prompt=body.prompt,
        messages=body.messages,
        tools=body.tools,
        tool_choice=body.tool_choice,
        chat_template_kwargs=template_variables(effort, body.chat_template_kwargs, runtime),
        documents=body.documents,
        continue_final_message=body.continue_final_message,
    )
    tokens, model = await runtime.tokenize(request, framed is not False), runtime.model_info
    spellings = (model.vocabulary.spellings[token] for token in tokens)
    names = (
        [each.decode(errors="backslashreplace") for each in spellings]
        if body.return_token_strs
        else None
    )
    context = model.max_context
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}


async def detokenize(raw: bytes, runtime: Runtime) -> dict[str, Any]:
    body = checked(fields_in(raw, _Tokens.__struct_fields__), _Tokens)
    check_model(body.model, runtime)
    check_ids(tuple(body.tokens), runtime.model_info, "tokens")
    return {
        "prompt": await anyio.to_thread.run_sync(runtime.model_info.vocabulary.text_of, body.tokens)
    }


async def count_tokens(raw: bytes, runtime: Runtime) -> dict[str, Any]:
    request, _, _, names = decoding.decode(raw, runtime)
    assert request.messages
    # Agents count histories that end in a whole reply, from which no other could go on.
    if any(map(request.messages[-1].get, ("tool_calls", "reasoning_content"))):
        request = replace(request, continue_final_message=False)
    with renamed(names):
        return {"input_tokens": len(await runtime.tokenize(request, True))}


async def render(decode: Decode, raw: bytes, runtime: Runtime) -> Any:
    """vllm-router routes a request by its prompt's tokens, which it asks a worker for."""
    exchange = decode(raw, "", runtime)
    with renamed(exchange.names):
        prompts = [{"token_ids": await runtime.tokenize(each, True)} for each in exchange.requests]
    return prompts if exchange.kind == "text_completion" else prompts[0]
