"""Lays out a replayed forward's own integers, and finds those that the device must set."""

from typing import NamedTuple, cast

import numpy as np

from stepfuse.runtime.backends.attention import Inputs, Ints, PoolRows, spread
from stepfuse.runtime.backends.replay import Choices
from stepfuse.runtime.cache.segments import SegmentedTensors
from stepfuse.runtime.models.forward import ForwardBatch


class Places(NamedTuple):
    codes: Ints
    """They end with one for each token."""
    reads: Ints | None
    writes: Ints | None
    """Both have the two halves of the address of each token's hidden state."""
    requests: int | None
    """The integer here says where the sampler's begin."""


def add_inputs(
    inputs: Inputs, batch: ForwardBatch, codes: np.ndarray, requests: np.ndarray | None
) -> Places:
    size, reads, writes = inputs.padded_size or 0, None, None
    if batch.reads is not None:
        addresses = _addresses(batch.reads, size)
        addresses[len(batch.positions) :] = addresses[0]  # padding must read something
        reads = inputs.ints(addresses.view(np.int32).ravel())
    if batch.writes is not None:
        writes = inputs.ints(_addresses(batch.writes, size).view(np.int32).ravel())
    place = None if requests is None else inputs.ragged(requests)
    return Places(inputs.ints(codes), reads, writes, place)


def choices_of(
    batch: ForwardBatch, places: Places, inputs: Inputs, ints: np.ndarray, turns: int
) -> Choices:
    """Finds the integers that depend on how many of each row's proposals were accepted."""
    assert batch.follows
    owners, shifts = spread(batch.sizes)[0], batch.follows.shifts(turns)
    size = len(owners)
    found = [(at, owners, ints[at, None] + shifts) for at in inputs.position_places(ints, size)]
    for place, pools in ((places.reads, batch.reads), (places.writes, batch.writes)):
        if place and pools:
            halves = _addresses(pools, size, shifts).view(np.int32).reshape(size, -1, 2)
            values = halves.swapaxes(1, 2).reshape(2 * size, -1)
            found.append((place.offset + np.arange(2 * size), owners.repeat(2), values))
    first_token = places.codes.offset + places.codes.shape[0] - (inputs.padded_size or 0)
    at, rows, values = map(np.concatenate, zip(*found, strict=True))
    return Choices(
        batch.follows, at, rows, values, first_token + batch.sizes.cumsum() - batch.sizes
    )


_UNSHIFTED = np.zeros(1, int)


def _addresses(pools: list[PoolRows], size: int, shifts: np.ndarray = _UNSHIFTED) -> np.ndarray:
    """Returns `[size, shifts]`, with 0 for a token that is in no pool."""
    addresses = np.zeros((size, len(shifts)), np.uint64)
    for pool in pools:
        rows, within = spread(pool.sizes)
        pages, offsets = np.divmod((pool.starts[rows] + within)[:, None] + shifts, pool.width)
        # A row with fewer proposals than another has no pages for shifts that it can't reach.
        blocks = pool.tables[rows[:, None], np.minimum(pages, pool.counts[rows, None] - 1)]
        tensors = cast(SegmentedTensors, pool.tensors)
        addresses[pool.firsts[rows] + within] = tensors.token_addresses(blocks, offsets)
    return addresses
