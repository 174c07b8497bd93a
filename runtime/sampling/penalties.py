"""Keeps a row's penalties and logit bias up to date, one token at a time."""

from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

import numpy as np

from stepfuse.runtime.sampling.types import Sampling


class Adjustments(NamedTuple):
    """Some logits are made less likely by a factor, and then shifted."""

    ids: np.ndarray
    changes: np.ndarray
    """`[ids, 2]`: each one's factor and shift."""


def has_penalties(sampling: Sampling) -> bool:
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return bool(sampling.logit_bias or counted or sampling.repetition_penalty != 1)


class Penalties:
    """Repetition counts the prompt and the output. Presence and frequency count the output."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self.length = 0
        """How many of the row's tokens it has seen."""
        self._sampling, self._prompt_length = sampling, prompt_length
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._ids, self._changes = np.zeros(0, np.int32), np.zeros((0, 2), np.float32)
        for token, bias in sampling.logit_bias.items():
            at = self._place(token)
            self._changes[at, 1] = bias

    @property
    def adjustments(self) -> Adjustments:
        """Views, which the next `extend` changes."""
        return Adjustments(self._ids[: len(self._places)], self._changes[: len(self._places)])

    def extend(self, tokens: Iterable[int]) -> None:
        sampling = self._sampling
        for token in tokens:
            self.length += 1
            is_output = self.length > self._prompt_length
            if token < 0 or not (is_output or sampling.repetition_penalty != 1):
                continue  # negative ids stand for an image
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
        if (at := self._places.get(token)) is None:
            self._places[token] = at = len(self._places)
            if at == len(self._ids):
                self._ids = np.resize(self._ids, 2 * at + 64)
                self._changes = np.resize(self._changes, (len(self._ids), 2))
            self._ids[at], self._changes[at] = token, (1, 0)
        return at
