"""Turns a request into a plan, or refuses it by the name of the field at fault."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, normalise
from stepfuse.actors.served import Served
from stepfuse.actors.types import Request
from stepfuse.config.errors import RequestError
from stepfuse.runtime.steps import Sampling

_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class Plan(Struct, frozen=True, kw_only=True):
    prompt: tuple[int, ...]
    sampling: Sampling
    seed: int
    n: int
    max_tokens: int
    stops: tuple[str, ...]
    eos: frozenset[int]
    score_prompt: bool
    grammar: Grammar | None
    drop_leading_space: bool


class _Options(Struct, kw_only=True):
    prompt: str | tuple[int, ...] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    prompt_logprobs: bool = False


def plan(request: Request, served: Served, spare_seed: int) -> Plan:
    """A pure function. `spare_seed` is for a request that has no seed."""
    given = {k: v for k, v in msgspec.structs.asdict(request).items() if v is not None}
    values = {"seed": spare_seed, **served.defaults, **given}
    if values.get("prompt_logprobs"):
        values.setdefault("logprobs", 0)
    options, sampling = checked(values, _Options), checked(values, Sampling)
    _check_ids(sampling.logit_bias, served, "logit_bias")
    grammar = None if request.grammar is None else normalise(request.grammar)
    if grammar and options.ignore_eos:
        raise RequestError(f"ignore_eos can't be combined with {grammar.field}", "ignore_eos")
    prompt = _prompt(request, options, served)
    room = served.traits.max_context - len(prompt)
    chat = request.messages is not None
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
        drop_leading_space=chat and not grammar and served.vocabulary.adds_space,
    )


def _prompt(request: Request, options: _Options, served: Served) -> tuple[int, ...]:
    if (options.prompt is None) == (request.messages is None):
        raise RequestError("a request needs either a prompt or messages", "prompt")
    vocabulary, context = served.vocabulary, served.traits.max_context
    field, prompt = "prompt", options.prompt
    if prompt is None:
        field = "messages"
        prompt = served.template.render(request.messages, options.chat_template_kwargs)
    elif options.chat_template_kwargs:
        raise RequestError("chat_template_kwargs needs messages", "chat_template_kwargs")
    if isinstance(prompt, str):
        if len(prompt) > context * vocabulary.longest_token:
            raise _too_long(f"{len(prompt)} characters", field, served)
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{field}: is not valid Unicode", field) from None
        # A chat template writes its own BOS.
        prompt = tuple(vocabulary.encode(prompt, add_special_tokens=field == "prompt"))
    if not prompt:
        raise RequestError(f"{field}: is empty", field)
    if len(prompt) >= context:
        raise _too_long(f"{len(prompt)} tokens", field, served)
    _check_ids(prompt, served, field)
    return prompt


def _check_ids(ids: tuple[int, ...] | Mapping[int, float], served: Served, field: str) -> None:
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
