"""Turns a request's text or messages into tokens that fit the context."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from stepfuse.actors.chat.messages import text_length
from stepfuse.actors.chat.reply import Reasoning, ReplyFormat
from stepfuse.actors.checks import checked
from stepfuse.actors.inputs.images import ImageProcessor, PreparedImage
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.tokenizing import tokenized
from stepfuse.actors.limits import max_characters, max_prompt_tokens
from stepfuse.actors.types import Request
from stepfuse.config.errors import RequestError, loggable_refusal


class _Options(Struct):
    prompt: str | tuple[int, ...] | None
    chat_template_kwargs: dict[str, Any] | None
    continue_final_message: bool | None
    documents: Annotated[list[dict[str, Any]], Meta(max_length=4096)] | None


_OF_CHATS = (
    *("chat_template_kwargs", "tools", "documents", "continue_final_message"),
    "max_reasoning_tokens",
)


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    reasoning: Reasoning = "no"
    reply: ReplyFormat = ReplyFormat()


def prompt_tokens(
    request: Request,
    tools: list[dict[str, Any]],
    images: Sequence[PreparedImage],
    model: ModelInfo,
    framed: bool = True,
) -> Prompt:
    """They may outnumber the context. `framed` lets the tokenizer add a BOS or such to a text."""
    options = checked(
        {name: getattr(request, name) for name in _Options.__struct_fields__}, _Options
    )
    if (options.prompt is None) == (request.messages is None):
        raise loggable_refusal("a request needs either a prompt or messages", "prompt")
    for name in _OF_CHATS:
        if getattr(request, name) and request.messages is None:
            raise loggable_refusal(f"{name} needs messages", name)
    if isinstance(options.prompt, str):
        return Prompt(encoded(options.prompt, "prompt", model, framed))
    if options.prompt is not None:
        return Prompt(options.prompt)
    variables = model.chat.effort_variables("none" if request.max_reasoning_tokens == 0 else None)
    variables |= options.chat_template_kwargs or {}
    continues = bool(options.continue_final_message)
    given = [request.messages, tools, variables, options.documents]
    check_length(text_length(given, max_characters(model.max_context)), "messages", model)
    text, reasoning, reply = model.chat.render(
        request.messages, tools, variables, continues, options.documents or ()
    )
    if images and isinstance(model.image_processor, ImageProcessor):
        first, *rest = text.split(model.image_processor.mark)
        if len(rest) != len(images):
            raise loggable_refusal("messages: the chat template leaves an image out", "messages")
        text = first + "".join(image.text + part for image, part in zip(images, rest, strict=True))
    # A chat template writes its own BOS.
    return Prompt(encoded(text, "messages", model), reasoning, reply)


def encoded(text: str, field: str, model: ModelInfo, framed: bool = False) -> tuple[int, ...]:
    if len(text) > model.max_context * model.vocabulary.longest_token:
        raise _too_long(f"{len(text)} characters", field, model)
    check_length(len(text), field, model)
    check_unicode(text, field)
    most = max_prompt_tokens(model.max_context)
    if len(tokens := tokenized(text, model.vocabulary, framed, most)) > most:
        raise _too_long(f"over {most} tokens", field, model)
    return tuple(tokens)


def check_length(characters: int, field: str, model: ModelInfo) -> None:
    if characters > (most := max_characters(model.max_context)):
        raise _too_long(f"over {most} characters, the most that are read", field, model)


def fitted(
    prompt: tuple[int, ...], suffix: str, request: Request, model: ModelInfo
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens before the reply and those after it, which leave it some room."""
    field = "prompt" if request.messages is None else "messages"
    after = encoded(suffix, "suffix", model) if suffix else ()
    if model.context == "whole":
        closing = model.vocabulary.closing
        if isinstance(request.prompt, str):
            prompt = prompt[: len(prompt) - len(closing)]
        after += closing
    if not prompt:
        raise loggable_refusal(f"{field}: is empty", field)
    if len(prompt) >= model.max_context:
        raise _too_long(f"{len(prompt)} tokens", field, model)
    if len(prompt) + len(after) >= model.max_context:
        raise _too_long(f"{len(prompt) + len(after)} tokens with its suffix", "suffix", model)
    check_ids(prompt, model, field)
    return prompt, after


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise loggable_refusal(f"{field}: is not valid Unicode", field) from None


def check_ids(ids: Collection[int], model: ModelInfo, field: str) -> None:
    size = model.vocabulary.size
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < size:
            raise RequestError(f"{field}: {token} is not a token id from 0 to {size - 1}", field)


def _too_long(size: str, field: str, model: ModelInfo) -> RequestError:
    limit = "memory.kv_budget holds" if model.context_is_budget else "the maximum context length is"
    problem = (
        f"{field}: {limit} {model.max_context} tokens with the reply, and the prompt has {size}"
    )
    return loggable_refusal(problem, field, "context_length_exceeded")
