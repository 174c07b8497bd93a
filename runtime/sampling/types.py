"""Sampling settings and logprobs, as plain values that checkpoints store."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

from stepfuse.config.settings import Fraction, Penalty, Repetition, Temperature, TopK


class Sampling(Struct, frozen=True, kw_only=True):
    temperature: Temperature = 1.0
    top_p: Fraction = 1.0
    top_k: TopK = 0
    min_p: Fraction = 0.0
    repetition_penalty: Repetition = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = field(default_factory=dict)
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    """None for no logprobs, else the number of alternatives to give beside each token's."""


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
