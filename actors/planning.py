"""Turns a request into a plan, or refuses it by the name of the field at fault."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, Parse, normalise
from stepfuse.actors.media.eyes import Eyes, Prepared
from stepfuse.actors.served import Served
from stepfuse.actors.text.chat import Reasoning
from stepfuse.actors.tools.declarations import Tools, declared
from stepfuse.actors.types import Request
from stepfuse.config.errors import RequestError
from stepfuse.config.settings import DenoisingSettings, Whitespace
from stepfuse.runtime.steps import Sampling

_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class FillRule(Struct, frozen=True, forbid_unknown_fields=True):
    after: _Stop
    text: Annotated[str, Meta(min_length=1, max_length=65536)]


class Plan(Struct, frozen=True, kw_only=True):
    """A request with nothing left open. Checkpoints store it."""

    prompt: Annotated[tuple[int, ...], Meta(min_length=1)]
    sampling: Sampling
    seed: int
    n: Annotated[int, Meta(ge=1, le=128)]
    max_tokens: Annotated[int, Meta(ge=0)]
    stops: tuple[_Stop, ...]
    eos: frozenset[int]
    score_prompt: bool
    grammar: Grammar | None
    whitespace: Whitespace
    drop_leading_space: bool
    reasoning: Reasoning
    tools: Tools | None
    fill: tuple[FillRule, ...]
    prediction: tuple[int, ...]
    nonce: int
    """Makes its ids differ from those of a request with the same seed."""
    adapter: str = ""
    """The hash of its content."""
    pictures: tuple[str, ...] = ()
    """The hash of each."""
    denoising: DenoisingSettings | None = None
    suffix: tuple[int, ...] = ()

    def room(self, context: int) -> int:
        return context - len(self.prompt) - len(self.suffix)


class _Options(Struct, kw_only=True):
    prompt: str | tuple[int, ...] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    prompt_logprobs: bool = False
    fill: Annotated[tuple[FillRule, ...], Meta(max_length=64)] = ()
    prediction: str = ""
    adapter: str = ""
    suffix: str = ""
    denoising: dict[str, Any] = {}


def plan(
    request: Request,
    served: Served,
    nonce: int,
    adapters: Mapping[str, str],
    images: Sequence[Prepared],
) -> tuple[Plan, Parse | None]:
    """A pure function. `nonce` is random, and is also the seed of a request that has none."""
    given = {k: v for k, v in msgspec.structs.asdict(request).items() if v is not None}
    values = {"seed": nonce, **served.defaults, **given}
    if values.get("prompt_logprobs"):
        values.setdefault("logprobs", 0)
    options, sampling = checked(values, _Options), checked(values, Sampling)
    check_ids(sampling.logit_bias, served, "logit_bias")
    grammar, parse = (None, None) if request.grammar is None else normalise(request.grammar)
    shown, tools = declared(request)
    _check_together(request, options, grammar, tools)
    if options.adapter and options.adapter not in adapters:
        names = ", ".join(adapters) or "none"
        raise RequestError(
            f"adapter: {options.adapter!r} is not mounted; those that are: {names}", "adapter"
        )
    if images and options.prompt_logprobs:
        raise RequestError("prompt_logprobs can't be combined with images", "prompt_logprobs")
    denoising = _denoising(request, options, served)
    prompt, reasoning = _prompt(request, options, shown, images, served)
    suffix = _suffix(options.suffix, len(prompt), served)
    room = served.traits.max_context - len(prompt) - len(suffix)
    if denoising and options.max_tokens is None and (suffix or served.traits.context == "whole"):
        options.max_tokens = denoising.block_length  # every step would carry the whole room
    drops_space = request.messages is not None and not grammar and served.vocabulary.adds_space
    return Plan(
        prompt=prompt,
        sampling=sampling,
        seed=options.seed,
        n=options.n,
        max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
        stops=(options.stop,) if isinstance(options.stop, str) else options.stop,
        eos=frozenset() if options.ignore_eos else served.vocabulary.eos,
        score_prompt=options.prompt_logprobs,
        grammar=grammar,
        whitespace=served.whitespace,
        drop_leading_space=drops_space,
        reasoning=reasoning,
        tools=tools,
        fill=_fill(options.fill, served),
        prediction=_prediction(options.prediction, drops_space, served),
        nonce=nonce,
        adapter=adapters.get(options.adapter, ""),
        pictures=tuple(picture.hash for image in images for picture in image.pictures),
        denoising=denoising,
        suffix=suffix,
    ), parse


def _check_together(
    request: Request, options: _Options, grammar: Grammar | None, tools: Tools | None
) -> None:
    if (options.prompt is None) == (request.messages is None):
        raise RequestError("a request needs either a prompt or messages", "prompt")
    for name in ("chat_template_kwargs", "tools"):
        if getattr(request, name) and request.messages is None:
            raise RequestError(f"{name} needs messages", name)
    if options.ignore_eos and (grammar or tools):
        other = grammar.field if grammar else "tools"
        raise RequestError(f"ignore_eos can't be combined with {other}", "ignore_eos")
    if not (request.propose is None or callable(request.propose)):
        raise RequestError("propose: expected a function", "propose")


def _denoising(request: Request, options: _Options, served: Served) -> DenoisingSettings | None:
    denoises = served.traits.context != "causal"
    idle = ("prediction", "propose", "prompt_logprobs") if denoises else ("suffix", "denoising")
    for name in idle:
        if getattr(request, name):
            method = "denoises" if denoises else "is autoregressive"
            problem = f"{name} is not supported by this model, which {method}"
            raise RequestError(problem, name, "unsupported_parameter")
    if not denoises:
        return None
    chosen = {name: value for name, value in options.denoising.items() if value is not None}
    values = msgspec.structs.asdict(served.denoising) | chosen
    return checked(values, DenoisingSettings, "denoising")


def _suffix(text: str, prompt_length: int, served: Served) -> tuple[int, ...]:
    vocabulary, context = served.vocabulary, served.traits.max_context
    if len(text) > context * vocabulary.longest_token:
        raise _too_long(f"a suffix of {len(text)} characters", "suffix", served)
    _check_unicode(text, "suffix")
    suffix = tuple(vocabulary.encode(text)) if text else ()
    suffix += vocabulary.closing if served.traits.context == "whole" else ()
    if prompt_length + len(suffix) >= context:
        raise _too_long(f"{prompt_length + len(suffix)} tokens with its suffix", "suffix", served)
    return suffix


def _fill(rules: tuple[FillRule, ...], served: Served) -> tuple[FillRule, ...]:
    if rules and not served.traits.composition.fill:
        raise RequestError("fill needs the setting composition.fill", "fill")
    vocabulary = served.vocabulary
    for at, rule in enumerate(rules):
        _check_unicode(rule.after + rule.text, f"fill[{at}]")
        if vocabulary.decode(vocabulary.guidance.tokenize_str(rule.text)) != rule.text:
            field = f"fill[{at}].text"
            raise RequestError(f"{field}: has text that the model has no tokens for", field)
    return rules


def _prediction(text: str, add_space: bool, served: Served) -> tuple[int, ...]:
    context = served.traits.max_context
    _check_unicode(text, "prediction")
    if len(text) > context * served.vocabulary.longest_token:
        raise RequestError(
            f"prediction: is longer than the context, {context} tokens", "prediction"
        )
    return tuple(served.vocabulary.guidance.tokenize_str(" " * add_space + text)) if text else ()


def _check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{field}: is not valid Unicode", field) from None


def _prompt(
    request: Request,
    options: _Options,
    tools: list[dict[str, Any]],
    images: Sequence[Prepared],
    served: Served,
) -> tuple[tuple[int, ...], Reasoning]:
    vocabulary, context = served.vocabulary, served.traits.max_context
    field, prompt = "prompt", options.prompt
    reasoning: Reasoning = "no"
    if prompt is None:
        field = "messages"
        prompt = served.template.render(request.messages, tools, options.chat_template_kwargs)
        reasoning = served.template.reasoning_after(prompt)
        if images and isinstance(served.eyes, Eyes):
            first, *rest = prompt.split(served.eyes.placeholder)
            if len(rest) != len(images):
                raise RequestError("messages: the chat template leaves an image out", "messages")
            prompt = first + "".join(
                image.text + text for image, text in zip(images, rest, strict=True)
            )
    if isinstance(prompt, str):
        if len(prompt) > context * vocabulary.longest_token:
            raise _too_long(f"{len(prompt)} characters", field, served)
        _check_unicode(prompt, field)
        # A chat template writes its own BOS.
        prompt = tuple(vocabulary.encode(prompt, add_special_tokens=field == "prompt"))
        if served.traits.context == "whole" and field == "prompt":  # it goes after the suffix
            prompt = prompt[: len(prompt) - len(vocabulary.closing)]
    if not prompt:
        raise RequestError(f"{field}: is empty", field)
    if len(prompt) >= context:
        raise _too_long(f"{len(prompt)} tokens", field, served)
    check_ids(prompt, served, field)
    return prompt, reasoning


def check_ids(ids: tuple[int, ...] | Mapping[int, float], served: Served, field: str) -> None:
    size = served.vocabulary.size
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < size:
            raise RequestError(f"{field}: {token} is not a token id from 0 to {size - 1}", field)


def _too_long(size: str, field: str, served: Served) -> RequestError:
    traits = served.traits
    limit = (
        "memory.kv_budget holds" if traits.context_is_budget else "the maximum context length is"
    )
    problem = (
        f"{field}: {limit} {traits.max_context} tokens with the reply, and the prompt has {size}"
    )
    return RequestError(problem, field, "context_length_exceeded")
