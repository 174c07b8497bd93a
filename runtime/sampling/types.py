"""Sampling settings and logprobs, as plain values that checkpoints store."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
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


class Logprobs:
    """Some tokens' logprobs in arrays: 12 bytes for each alternative, where objects take 120."""

    __slots__ = ("_values", "_widths", "ids")

    def __init__(self, entries: Iterable[Logprob] = ()) -> None:
        self.ids = array("i")
        """Each token, followed by its alternatives."""
        self._values, self._widths = array("d"), array("i")
        for token, logprob, top in entries:
            ids, values = zip((token, logprob), *top, strict=True)
            self.ids.extend(ids)
            self._values.extend(values)
            self._widths.append(len(ids))

    def __len__(self) -> int:
        return len(self._widths)

    def __iter__(self) -> Iterator[Logprob]:
        ids, values, end = self.ids, self._values, 0
        for width in self._widths:
            at, end = end, end + width
            top = zip(ids[at + 1 : end], values[at + 1 : end], strict=True)
            yield Logprob(ids[at], values[at], tuple(top))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Logprobs) and list(self) == list(other)

    def __hash__(self) -> int:
        return len(self)

    def tokens(self) -> Iterator[int]:
        return map(self.ids.__getitem__, self._starts())

    def values(self) -> Iterator[float]:
        """The tokens' own logprobs."""
        return map(self._values.__getitem__, self._starts())

    def extend(self, more: "Logprobs") -> None:
        self.ids += more.ids
        self._values += more._values
        self._widths += more._widths

    def split(self, count: int) -> tuple["Logprobs", "Logprobs"]:
        """The first `count`, and the rest."""
        if count >= len(self):
            return self, NO_LOGPROBS
        cut, first, rest = sum(self._widths[:count]), Logprobs(), Logprobs()
        first.ids, rest.ids = self.ids[:cut], self.ids[cut:]
        first._values, rest._values = self._values[:cut], self._values[cut:]
        first._widths, rest._widths = self._widths[:count], self._widths[count:]
        return first, rest

    def _starts(self) -> Iterator[int]:
        return islice(accumulate(self._widths, initial=0), len(self))


NO_LOGPROBS = Logprobs()
"""Shared, so never to be extended."""
