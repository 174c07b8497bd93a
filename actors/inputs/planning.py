"""Turns requests into plans, or refuses them by the name of the field at fault."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stepfuse.actors.chat.tools.declarations import Tools, declared
from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, Parse, normalise
from stepfuse.actors.inputs.images import PreparedImage
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.prompts import (
    check_ids,
    check_unicode,
    fitted,
    prompt_tokens,
)
from stepfuse.actors.inputs.totals import Totals
from stepfuse.actors.limits import MAX_FILL, MAX_PREDICTION
from stepfuse.actors.plan import FillRule, Plan, Stop
from stepfuse.actors.types import Request
from stepfuse.config.errors import RequestError, loggable_refusal
from stepfuse.config.settings import DenoisingSettings
from stepfuse.runtime.sampling.types import Sampling

# A block can't be cut into chunks, so a long one holds up every row beside it.
_LONGEST_BLOCK = 128
# llguidance holds the interpreter while it tokenizes, so it gets a long text cut at words' ends.
_PIECE = re.compile(r".{1,32768}\w{0,256}", re.DOTALL)


class _Options(Struct, kw_only=True):
    max_reasoning_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=256)] = ()
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    stop: Stop | Annotated[tuple[Stop, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    prompt_logprobs: bool = False
    fill: Annotated[tuple[FillRule, ...], Meta(max_length=64)] = ()
    prediction: str = ""
    adapter: str = ""
    suffix: str = ""
    denoising: dict[str, Any] = {}


class _Checked(NamedTuple):
    """All of a request but its prompt. Requests that differ in nothing else share one."""

    plan: Plan
    """Without what follows from the prompt."""
    options: _Options
    parse: Parse | None
    shown_tools: list[dict[str, Any]]


def plans(
    requests: Sequence[Request],
    model: ModelInfo,
    nonces: Sequence[int],
    adapters: Mapping[str, str],
    images: Sequence[Sequence[PreparedImage]],
) -> tuple[list[Plan], Parse | None]:
    """A pure function. Each nonce is random, and is also the seed of a request that has none."""
    planned: list[Plan] = []
    shared: list[_Checked] = []
    totals, last = Totals(model.max_context), None
    for request, nonce, own in zip(requests, nonces, images, strict=True):
        if (rest := replace(request, prompt=None)) != last:
            shared.append(_checked(request, model, adapters, bool(own)))
        planned.append(_with_prompt(shared[-1], request, model, nonce, own))
        totals.add(planned[-1], "prompt" if request.messages is None else "messages")
        last = rest
    return planned, shared[0].parse


def _with_prompt(
    shared: _Checked,
    request: Request,
    model: ModelInfo,
    nonce: int,
    images: Sequence[PreparedImage],
) -> Plan:
    plan, options = shared.plan, shared.options
    prompt, reasoning, reply = prompt_tokens(request, shared.shown_tools, images, model)
    prompt, suffix = fitted(prompt, options.suffix, request, model)
    room, most = model.max_context - len(prompt) - len(suffix), options.max_tokens
    if plan.denoising and most is None and (suffix or model.context == "whole"):
        most = plan.denoising.block_length  # every step would carry the whole room
    return replace(
        plan,
        prompt=prompt,
        seed=nonce if options.seed is None else options.seed,
        max_tokens=room if most is None else min(most, room),
        reasoning=reasoning,
        nonce=nonce,
        pictures=tuple(tile.hash for image in images for tile in image.inputs),
        suffix=suffix,
        reply=reply if plan.tools else replace(reply, calls=None),
    )


def _checked(
    request: Request, model: ModelInfo, adapters: Mapping[str, str], has_images: bool
) -> _Checked:
    given = {k: v for k, v in msgspec.structs.asdict(request).items() if v is not None}
    values = model.defaults | given
    if values.get("prompt_logprobs"):
        values.setdefault("logprobs", 0)
    options, sampling = checked(values, _Options), checked(values, Sampling)
    check_ids(sampling.logit_bias, model, "logit_bias")
    check_ids(options.stop_token_ids, model, "stop_token_ids")
    grammar, parse = (None, None) if request.grammar is None else normalise(request.grammar)
    shown, tools = declared(request)
    _check_together(request, options, grammar, tools)
    if options.adapter and options.adapter not in adapters:
        names = ", ".join(adapters) or "none"
        raise RequestError(
            f"adapter: {options.adapter!r} is not mounted; those that are: {names}", "adapter"
        )
    if has_images and options.prompt_logprobs:
        raise loggable_refusal("prompt_logprobs can't be combined with images", "prompt_logprobs")
    denoising = _denoising(request, options, model)
    drops_space = request.messages is not None and model.vocabulary.adds_space
    drops_space &= not (grammar or request.continue_final_message)
    plan = Plan(
        prompt=(),
        sampling=sampling,
        seed=0,
        n=options.n,
        max_tokens=0,
        stops=(options.stop,) if isinstance(options.stop, str) else options.stop,
        eos=frozenset() if options.ignore_eos else model.vocabulary.eos,
        score_prompt=options.prompt_logprobs,
        grammar=grammar,
        whitespace=model.whitespace,
        drop_leading_space=drops_space,
        reasoning="no",
        tools=tools,
        fill=_fill(options.fill, model),
        prediction=_prediction(options.prediction, drops_space, model),
        nonce=0,
        adapter=adapters.get(options.adapter, ""),
        denoising=denoising,
        max_reasoning_tokens=options.max_reasoning_tokens,
        stop_tokens=frozenset(options.stop_token_ids),
        min_tokens=options.min_tokens,
        priority=options.priority,
    )
    return _Checked(plan, options, parse, shown)


def _check_together(
    request: Request, options: _Options, grammar: Grammar | None, tools: Tools | None
) -> None:
    if request.continue_final_message and grammar:
        raise loggable_refusal(
            f"{grammar.field} can't apply to a reply that has begun", grammar.field
        )
    if options.ignore_eos and (grammar or tools):
        other = grammar.field if grammar else "tools"
        raise loggable_refusal(f"ignore_eos can't be combined with {other}", "ignore_eos")
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise loggable_refusal("min_tokens: is more than the reply may have", "min_tokens")
    if not (request.propose is None or callable(request.propose)):
        raise loggable_refusal("propose: expected a function", "propose")


def _denoising(request: Request, options: _Options, model: ModelInfo) -> DenoisingSettings | None:
    denoises = model.context != "causal"
    idle = ("prediction", "propose", "prompt_logprobs") if denoises else ("suffix", "denoising")
    for name in idle:
        if getattr(request, name):
            method = "denoises" if denoises else "is autoregressive"
            problem = f"{name} is not supported by this model, which {method}"
            raise loggable_refusal(problem, name, "unsupported_parameter")
    if not denoises:
        return None
    chosen = {name: value for name, value in options.denoising.items() if value is not None}
    values = msgspec.structs.asdict(model.denoising) | chosen
    settings = checked(values, DenoisingSettings, "denoising")
    if settings.block_length > (limit := max(_LONGEST_BLOCK, model.denoising.block_length)):
        field = "denoising.block_length"
        raise loggable_refusal(
            f"{field}: can be {limit} at most, unless the setting is larger", field
        )
    return settings


def _fill(rules: tuple[FillRule, ...], model: ModelInfo) -> tuple[FillRule, ...]:
    if rules and not model.composition.fill:
        raise loggable_refusal("fill needs the setting composition.fill", "fill")
    if sum(len(rule.text) for rule in rules) > MAX_FILL:
        raise loggable_refusal(
            f"fill: the rules' texts can have {MAX_FILL} characters in all", "fill"
        )
    vocabulary = model.vocabulary
    for at, rule in enumerate(rules):
        check_unicode(rule.after + rule.text, f"fill[{at}]")
        if vocabulary.decode(vocabulary.guidance.tokenize_str(rule.text)) != rule.text:
            field = f"fill[{at}].text"
            raise loggable_refusal(f"{field}: has text that the model has no tokens for", field)
    return rules


def _prediction(text: str, add_space: bool, model: ModelInfo) -> tuple[int, ...]:
    context = model.max_context
    if len(text) > (most := min(context * model.vocabulary.longest_token, MAX_PREDICTION)):
        problem = f"is longer than the context, {context} tokens"
        problem = f"is over {most} characters" if most == MAX_PREDICTION else problem
        raise loggable_refusal(f"prediction: {problem}", "prediction")
    check_unicode(text, "prediction")
    pieces = _PIECE.findall(" " * add_space + text) if text else ()
    return tuple(chain.from_iterable(map(model.vocabulary.guidance.tokenize_str, pieces)))
