"""Keeps a row's penalties and logit bias up to date, one token at a time."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from stepfuse.runtime.sampling.types import Sampling


class Adjustments(NamedTuple):
    """Some logits are made less likely by a factor, and then shifted."""

    ids: np.ndarray
    changes: np.ndarray
    """`[ids, 2]`: each one's factor and shift."""


def counts_tokens(sampling: Sampling) -> bool:
    """Whether a token's logits are adjusted by the tokens before it."""
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return bool(counted or sampling.repetition_penalty != 1)


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.logit_bias) or counts_tokens(sampling)


class Penalties:
    """Repetition counts the prompt and the output. Presence and frequency count the output."""

    def __init__(self, sampling: Sampling, prompt_length: int, prompt: Sequence[int]) -> None:
        """`prompt` is as much of it as is settled."""
        self.length = len(prompt)
        """How many of the row's tokens it has seen."""
        self._sampling, self._prompt_length, bias = sampling, prompt_length, sampling.logit_bias
        repeated = np.asarray(prompt if sampling.repetition_penalty != 1 else (), np.int32)
        repeated = repeated[repeated >= 0]  # negative ids stand for an image
        biased = np.fromiter(bias, np.int32, len(bias))
        self._first_ids = np.flatnonzero(np.bincount(np.concatenate([repeated, biased])))
        """The prompt's and the bias's, in order. There may be many, so they are in no dict."""
        self._ids, self._size = self._first_ids.astype(np.int32), len(self._first_ids)
        self._changes = np.tile(np.array([1, 0], np.float32), (self._size, 1))
        self._changes[np.isin(self._ids, repeated), 0] = sampling.repetition_penalty
        self._changes[self._ids.searchsorted(biased), 1] = list(bias.values())
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}

    @property
    def adjustments(self) -> Adjustments:
        """Views, which the next `extend` changes."""
        return Adjustments(self._ids[: self._size], self._changes[: self._size])

    def extend(self, tokens: Iterable[int]) -> None:
        sampling = self._sampling
        for token in tokens:
            self.length += 1
            is_output = self.length > self._prompt_length
            if token < 0 or not (is_output or sampling.repetition_penalty != 1):
                continue
            at = self._place(token)
            self._changes[at, 0] = sampling.repetition_penalty
            if is_output:
                self._counts[token] = count = self._counts.get(token, 0) + 1
                penalty = sampling.presence_penalty + count * sampling.frequency_penalty
                self._changes[at, 1] = sampling.logit_bias.get(token, 0.0) - penalty

    def after(self, tokens: Iterable[int]) -> "Penalties":
        """Returns a copy that has also seen these tokens, which may yet be taken back."""
        other = copy(self)
        other._places, other._counts = self._places.copy(), self._counts.copy()
        other._ids, other._changes = self._ids.copy(), self._changes.copy()
        other.extend(tokens)
        return other

    def _place(self, token: int) -> int:
        if (at := self._places.get(token)) is not None:
            return at
        at = int(self._first_ids.searchsorted(token))
        if at == len(self._first_ids) or self._first_ids[at] != token:
            at, self._size = self._size, self._size + 1
            if at == len(self._ids):
                self._ids = np.resize(self._ids, at + at // 4 + 64)
                self._changes = np.resize(self._changes, (len(self._ids), 2))
            self._ids[at], self._changes[at] = token, (1, 0)
        self._places[token] = at
        return at
