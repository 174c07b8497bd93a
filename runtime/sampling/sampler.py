"""Keyed sampling: a token is the argmax of the processed logits plus Gumbel noise.

The noise is a hash of (seed, choice, position, token id). So a row's tokens don't depend on its
neighbours, on how its positions were grouped into steps, or on any global state.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from stepfuse.runtime.engine.messages import Logprob, Open, Sampling
from stepfuse.runtime.sampling.arrays import OnDevice


class Draw(NamedTuple):
    """One position to sample. It follows `tokens` and then `proposed`."""

    row: Open
    tokens: Sequence[int]
    proposed: Sequence[int]
    mask: bytes | None


def _adjusts(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty or sampling.frequency_penalty
    return bool(sampling.logit_bias or penalties or sampling.repetition_penalty != 1)


def _truncates(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)


def heat_of(sampling: Sampling) -> float:
    # Below this the noise is lost in rounding anyway, and a quotient could overflow.
    return sampling.temperature and max(sampling.temperature, 1e-6)


def min_p_gap(sampling: Sampling) -> float:
    """How far below the highest logit a kept one may lie, as a negative number."""
    return sampling.temperature * np.log(sampling.min_p) if sampling.min_p else -np.inf


def noise_keys(draws: list[Draw]) -> np.ndarray:
    """`[draws, 2]` as uint32."""
    names = (f"{d.row.seed} {d.row.choice} {len(d.tokens) + len(d.proposed)}" for d in draws)
    digests = b"".join(blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def mask_bytes(draws: list[Draw], vocabulary: int) -> np.ndarray:
    size = -(-vocabulary // 8)
    joined = b"".join(draw.mask[:size] if draw.mask else b"\xff" * size for draw in draws)
    return np.frombuffer(joined, np.uint8).reshape(len(draws), size)


class Sampler:
    def __init__(self, arrays: OnDevice, vector_greedy: bool) -> None:
        self._arrays, self._xp, self._vector_greedy = arrays, arrays.xp, vector_greedy
        self._perturb = arrays.fuse(self._perturbed)
        self._allow = arrays.fuse(self._allowed)

    def choose(self, logits: Any, draws: list[Draw]) -> Any:
        """A token for each row of `logits`, as int32."""
        xp, settings = self._xp, [draw.row.sampling for draw in draws]
        if any(map(_adjusts, settings)):
            logits = self._adjusted(logits.astype(xp.float32), draws)
        if self._vector_greedy and not any(d.mask or d.row.sampling.temperature for d in draws):
            return xp.argmax(logits, axis=1).astype(xp.int32)
        return self._pick(logits, draws)

    def logprobs(self, logits: Any, tokens: Any, tops: list[int]) -> Callable[[], list[Logprob]]:
        """Start on the model's own logprobs of `tokens`. The function returned waits for them."""
        xp, most = self._xp, min(max(tops), logits.shape[1] - 1)
        logits = logits.astype(xp.float32)
        shifted = logits - xp.max(logits, axis=1, keepdims=True)
        ids = tokens[:, None]
        if most:
            best = xp.argpartition(-shifted, most, axis=1)[:, :most]
            ids = xp.concatenate([ids, best.astype(xp.int32)], axis=1)
        total = xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
        values = xp.maximum(xp.take_along_axis(shifted, ids, axis=1) - total, -9999.0)
        self._arrays.start(ids, values)

        def finish() -> list[Logprob]:
            found = []
            for top, row_ids, row_values in zip(tops, ids.tolist(), values.tolist(), strict=True):
                own, *others = zip(row_ids, row_values, strict=True)
                others.sort(key=lambda pair: (-pair[1], pair[0]))
                found.append(Logprob(*own, tuple(others[:top])))
            return found

        return finish

    def _adjusted(self, logits: Any, draws: list[Draw]) -> Any:
        """Repetition counts the prompt and the output. Presence and frequency count the output."""
        changes: list[dict[int, tuple[float, float]]] = []
        for row, tokens, proposed, _ in draws:
            sampling, change = row.sampling, {}
            if sampling.repetition_penalty != 1:
                change = {
                    t: (sampling.repetition_penalty, 0.0) for t in {*tokens, *proposed} if t >= 0
                }
            shifts = dict(sampling.logit_bias)
            if sampling.presence_penalty or sampling.frequency_penalty:
                unsent = max(row.prompt_length - len(tokens), 0)  # a block may begin in the prompt
                output = (*tokens[row.prompt_length :], *proposed[unsent:])
                for token, count in Counter(output).items():
                    penalty = sampling.presence_penalty + count * sampling.frequency_penalty
                    shifts[token] = shifts.get(token, 0.0) - penalty
            for token, shift in shifts.items():
                change[token] = (change.get(token, (1.0, 0.0))[0], shift)
            changes.append(change or {0: (1.0, 0.0)})
        # Rows are padded by repeating their own entries, which write the same values again.
        width, xp = max(map(len, changes)), self._xp
        ids = self._arrays.ints([np.resize(list(change), width) for change in changes])
        pairs = np.array([np.resize(list(c.values()), (width, 2)) for c in changes], np.float32)
        factor, shift = xp.array(pairs[..., 0]), xp.array(pairs[..., 1])
        old = xp.take_along_axis(logits, ids, axis=1)
        return self._arrays.put(logits, ids, xp.where(old > 0, old / factor, old * factor) + shift)

    def _pick(self, logits: Any, draws: list[Draw]) -> Any:
        if any(draw.mask for draw in draws):
            logits = self._masked(logits, draws)
        if not self._vector_greedy or any(draw.row.sampling.temperature for draw in draws):
            logits = self._noisy(logits, draws)
        return self._xp.argmax(logits, axis=1).astype(self._xp.int32)

    def _masked(self, logits: Any, draws: list[Draw]) -> Any:
        xp, (rows, vocabulary) = self._xp, logits.shape
        octets = xp.array(mask_bytes(draws, vocabulary)[:, :, None])
        bits = (octets & xp.array(1 << np.arange(8, dtype=np.uint8))).reshape(rows, -1)
        return self._allow(logits, bits[:, :vocabulary])

    def _allowed(self, logits: Any, bits: Any) -> Any:
        return self._xp.where(bits != 0, logits, -np.inf)

    def _noisy(self, logits: Any, draws: list[Draw]) -> Any:
        xp, settings = self._xp, [draw.row.sampling for draw in draws]
        heat = self._column([heat_of(s) for s in settings])
        floor = self._column([-np.inf] * len(draws))
        if any(map(_truncates, settings)):
            floor = self._nucleus_floor(logits, settings, heat)
        if any(s.min_p for s in settings):
            gaps = self._column([min_p_gap(s) for s in settings])
            floor = xp.maximum(floor, xp.max(logits, axis=1, keepdims=True) + gaps)
        keys = xp.array(noise_keys(draws))
        ids = xp.arange(logits.shape[1], dtype=xp.uint32)
        return self._perturb(logits, floor, heat, ids, keys[:, :1], keys[:, 1:])

    def _nucleus_floor(self, logits: Any, settings: list[Sampling], heat: Any) -> Any:
        """The lowest logit that top_k and then top_p keep. Ties with it are kept too."""
        xp, vocabulary = self._xp, logits.shape[1]
        ranked = -xp.sort(-logits, axis=1).astype(xp.float32)
        last = [min(s.top_k, vocabulary) - 1 if s.top_k > 0 else vocabulary - 1 for s in settings]
        last_kept = self._arrays.ints(last)[:, None]
        mass = xp.cumsum(xp.exp((ranked - ranked[:, :1]) / xp.maximum(heat, 1e-6)), axis=1)
        share = self._column([s.top_p if s.top_p < 1 else 2 for s in settings])
        enough = share * xp.take_along_axis(mass, last_kept, axis=1)
        needed = xp.sum(mass < enough, axis=1, keepdims=True)
        return xp.take_along_axis(ranked, xp.minimum(needed, last_kept), axis=1)

    def _perturbed(
        self, logits: Any, floor: Any, heat: Any, ids: Any, first: Any, second: Any
    ) -> Any:
        xp = self._xp
        bits = ids
        for key in (first, second):
            bits = bits + key
            bits = (bits ^ (bits >> 16)) * 0x7FEB352D
            bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
        uniform = ((bits >> 9).astype(xp.float32) + 0.5) * 2.0**-23
        return xp.where(logits >= floor, logits - heat * xp.log(-xp.log(uniform)), -np.inf)

    def _column(self, values: Sequence[float]) -> Any:
        return self._xp.array(np.array(values, np.float32)[:, None])
