"""Keeps each running row's settings and block tables by slot, and gathers batches from them."""

from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import cast

import numpy as np
from msgspec import Struct

from stepfuse.runtime.backends.attention import PoolRows, spread
from stepfuse.runtime.cache.block_pool import BlockPool, Budget
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.cache.states import StateSlot
from stepfuse.runtime.cache.tensors import PoolTensors
from stepfuse.runtime.engine.messages import MaskedSpan, Open, Pooling
from stepfuse.runtime.models.forward import ForwardBatch, ImageTokens
from stepfuse.runtime.models.images import overlaps, rope_positions
from stepfuse.runtime.sampling.arrays import Verification
from stepfuse.runtime.sampling.penalties import Adjustments, Penalties, has_penalties
from stepfuse.runtime.sampling.sampler import SamplingBatch, dials_of, noise_keys, noise_name
from stepfuse.runtime.sampling.types import Sampling

NO_SETTINGS = Open(sampling=Sampling(), seed=0, choice=0, prompt_length=0, request=0)
"""For a sequence that is never sampled."""


class Span(Struct, frozen=True, gc=False):
    """The next `size` tokens of a sequence. The last `wanted` of them return their states."""

    sequence: Sequence
    size: int
    wanted: int
    masked_span: MaskedSpan | None = None
    """The tokens end with this, and its masked ones are the wanted ones."""


class Draw(Struct, frozen=True, gc=False):
    """One position to sample. It follows the sequence's tokens, and then `uncommitted`."""

    sequence: Sequence
    uncommitted: tuple[int, ...]
    mask: bytes | None
    unread: int = 0
    """This many more tokens come between, which the host doesn't know. No penalty counts them."""


@dataclass(slots=True)
class _Slot:
    """The part of a row's state that isn't kept in the arrays."""

    index: int
    open: Open
    noise_name: bytes
    has_penalties: bool
    penalties: Penalties | None = None
    """Made for its first draw, when its prompt has come."""
    version: tuple[int, int] = (-1, -1)
    """Of the sequence and of the pools, when its block tables were copied."""


class InputBatch:
    def __init__(self, groups: int, budget: Budget, recurrent: Many[int] = ()) -> None:
        """`groups` is the number of block tables that a row has. Some may be `recurrent`."""
        self._budget, self._recurrent = budget, recurrent
        self._slots: dict[Sequence, _Slot] = {}
        self._free: list[int] = []
        self._pools: list[BlockPool] = []
        self._dials: np.ndarray = np.zeros((0, 4))
        self._pool_ids: np.ndarray = np.zeros((0, groups), np.int32)
        self._block_counts: np.ndarray = np.zeros((0, groups), np.int32)
        self._block_tables: np.ndarray = np.zeros((0, groups, 1), np.int32)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._slots

    def add(self, sequence: Sequence, opening: Open) -> None:
        if not self._free:
            self._add_slots()
        index, sampling = self._free.pop(), opening.sampling
        self._dials[index] = dials_of(sampling)
        name = noise_name(opening.seed, opening.choice)
        self._slots[sequence] = _Slot(index, opening, name, has_penalties(sampling))

    def remove(self, sequence: Sequence) -> None:
        if slot := self._slots.pop(sequence, None):
            self._free.append(slot.index)

    def forward_batch(self, spans: list[Span]) -> ForwardBatch:
        """The rows' recurrent states then count on this forward being run."""
        sequences = [span.sequence for span in spans]
        slots = [self._slots[sequence] for sequence in sequences]
        starts = np.array([sequence.length for sequence in sequences])
        sizes = np.array([span.size for span in spans])
        counts = np.array([span.wanted for span in spans])
        ends = sizes.cumsum()
        rows, within = spread(sizes)
        wanted_rows, wanted_within = spread(counts)
        positions, wanted = starts[rows] + within, (ends - counts)[wanted_rows] + wanted_within
        reach = None
        if any(span.masked_span or span.sequence.block_length > 1 for span in spans):
            reach, wanted = _in_blocks(spans, positions)
        adapters = [slot.open.adapter for slot in slots]
        images, rope = _images(spans, [slot.open for slot in slots])
        for image, own, first in images:
            if image.attention != "causal":
                reach, end = (
                    positions.copy() if reach is None else reach,
                    first + own.stop - own.start,
                )
                reach[first:end] = positions[end - 1]
        seconds = None
        if slots[0].open.pooling:
            seconds = np.array([(slot.open.pooling or Pooling()).second_text for slot in slots])
        return ForwardBatch(
            sequences=sequences,
            sizes=sizes,
            positions=positions,
            wanted=wanted,
            groups=self._groups(sequences, ends - sizes, starts, sizes),
            progress={group: _progress(spans, group) for group in self._recurrent},
            reach=reach,
            adapters=adapters if any(adapters) else None,
            images=images,
            rope_positions=rope,
            token_types=np.zeros(0, int) if seconds is None else positions >= seconds[rows],
        )

    def hidden_rows(
        self, sequences: list[Sequence], firsts: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> list[PoolRows]:
        """Says where some of the rows' hidden states lie. Those are their last group."""
        return self._pool_rows(self._indices(sequences), -1, firsts, starts, sizes)

    def sampling_batch(
        self, draws: list[Draw], follows: Verification | None = None, turns: int = 1
    ) -> SamplingBatch:
        slots = [self._slots[draw.sequence] for draw in draws]
        dials = self._dials[[slot.index for slot in slots]]
        keys = np.zeros((len(draws), 2), np.uint32)
        if dials[:, 0].any():
            names = [slot.noise_name for slot in slots]
            positions = [len(d.sequence.tokens) + len(d.uncommitted) + d.unread for d in draws]
            shifts = len(follows.shifts(turns)) if follows else 0
            keys = _later_keys(names, positions, shifts) if shifts else noise_keys(names, positions)
        masks = [draw.mask for draw in draws]
        return SamplingBatch(dials, keys, masks, _adjustments(draws, slots), follows)

    def _groups(
        self, sequences: list[Sequence], firsts: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> list[list[PoolRows]]:
        if not (count := self._pool_ids.shape[1]):
            return []
        indices = self._indices(sequences)
        return [self._pool_rows(indices, group, firsts, starts, sizes) for group in range(count)]

    def _indices(self, sequences: list[Sequence]) -> np.ndarray:
        """Returns their slots, with the block tables there brought up to date."""
        slots, resizes = [self._slots[sequence] for sequence in sequences], self._budget.resizes
        for sequence, slot in zip(sequences, slots, strict=True):
            if slot.version != (sequence.version, resizes):
                self._copy_tables(sequence, slot.index)
                slot.version = (sequence.version, resizes)
        return np.array([slot.index for slot in slots])

    def _pool_rows(
        self,
        indices: np.ndarray,
        group: int,
        firsts: np.ndarray,
        starts: np.ndarray,
        sizes: np.ndarray,
    ) -> list[PoolRows]:
        pools, pool_ids = [], self._pool_ids[indices, group]
        for pool_id in dict.fromkeys(pool_ids.tolist()):
            pool, own = self._pools[pool_id], np.flatnonzero(pool_ids == pool_id)
            counts = self._block_counts[indices[own], group]
            tables = self._block_tables[indices[own], group, : counts.max()]
            tensors = cast(PoolTensors, pool.storage)
            pools.append(
                PoolRows(tensors, pool.width, firsts[own], starts[own], sizes[own], tables, counts)
            )
        return pools

    def _copy_tables(self, sequence: Sequence, index: int) -> None:
        for group, table in enumerate(sequence.block_tables):
            count = len(table.blocks)
            if (missing := count - self._block_tables.shape[2]) > 0:
                more = max(missing, self._block_tables.shape[2])
                self._block_tables = np.pad(self._block_tables, ((0, 0), (0, 0), (0, more)))
            if table.pool not in self._pools:
                self._pools.append(table.pool)
            self._pool_ids[index, group] = self._pools.index(table.pool)
            self._block_counts[index, group] = count
            self._block_tables[index, group, :count] = [block.index for block in table.blocks]

    def _add_slots(self) -> None:
        have = len(self._dials)
        more = max(have, 8)
        self._dials, self._pool_ids, self._block_counts, self._block_tables = (
            np.concatenate([array, np.zeros((more, *array.shape[1:]), array.dtype)])
            for array in (self._dials, self._pool_ids, self._block_counts, self._block_tables)
        )
        self._free += reversed(range(have, have + more))


def _later_keys(names: list[bytes], positions: list[int], count: int) -> np.ndarray:
    """Returns `[draws, count, 2]`, from each position on. A row's draws share most of them."""
    places: dict[tuple[bytes, int], int] = {}
    indices = [
        [places.setdefault((name, at), len(places)) for at in range(first, first + count)]
        for name, first in zip(names, positions, strict=True)
    ]
    keys: np.ndarray = noise_keys(*zip(*places, strict=True))[indices]
    return keys


def _progress(spans: list[Span], group: int) -> np.ndarray:
    rows = []
    for span in spans:
        sequence = span.sequence
        slot = cast(StateSlot, sequence.entries[group])
        rows.append(slot.advance(sequence.length, sequence.length + span.size, sequence.settled))
    return np.array(rows)


def _adjustments(draws: list[Draw], slots: list[_Slot]) -> dict[int, Adjustments]:
    found = {}
    last: tuple[Sequence, Penalties] | None = None
    for at, (draw, slot) in enumerate(zip(draws, slots, strict=True)):
        if not slot.has_penalties:
            continue
        sequence, tokens, length = draw.sequence, draw.sequence.tokens, slot.open.prompt_length
        penalties = slot.penalties = slot.penalties or Penalties(
            slot.open.sampling, length, tokens[: min(length, sequence.settled)]
        )
        penalties.extend(tokens[penalties.length : sequence.settled])
        if last and last[0] is sequence:
            penalties = last[1]  # a row's draws come in order, so each goes on from the last
        unseen = draw.uncommitted[max(penalties.length - len(tokens), 0) :]
        if unseen or penalties.length < len(tokens):
            penalties = penalties.after((*tokens[penalties.length :], *unseen))
        found[at], last = penalties.adjustments, (sequence, penalties)
    return found


def _in_blocks(spans: list[Span], positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the last position that each token sees, and the indices of the wanted tokens."""
    reach, end = positions.copy(), 0
    wanted: list[int] = []
    for span in spans:
        own, end, length = reach[end : end + span.size], end + span.size, span.sequence.block_length
        own += length - 1 - own % length
        if masked_span := span.masked_span:
            own[-len(masked_span.tokens) :] = positions[end - 1]
            wanted += (end - len(masked_span.tokens) + at for at in masked_span.masked)
        else:
            wanted += range(end - span.wanted, end)
    return reach, np.array(wanted, int)


def _images(spans: list[Span], openings: Many[Open]) -> tuple[list[ImageTokens], np.ndarray | None]:
    """Returns the forward's image tokens, and its positions for RoPE if images change them."""
    if not any(opening.images for opening in openings):
        return [], None
    found, rope, first = [], [], 0
    for span, opening in zip(spans, openings, strict=True):
        bounds = opening.images, span.sequence.length, span.sequence.length + span.size
        found += [ImageTokens(image, own, first + at) for image, own, at in overlaps(*bounds)]
        rope.append(rope_positions(*bounds))
        first += span.size
    has_grid = any(image.grid for opening in openings for _, image in opening.images[:1])
    return found, np.concatenate(rope, axis=1) if has_grid else None
