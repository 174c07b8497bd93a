"""Checks at load that our forward gives the stock model's logits, and that a replay gives ours."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.replay import Graphs
from stepfuse.runtime.cache import handover
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, Span
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model, distance
from stepfuse.runtime.sampling.arrays import NextTokens
from stepfuse.runtime.sampling.sampler import Sampler, SamplingBatch, SamplingJob, dials_of
from stepfuse.runtime.sampling.types import Sampling

NewRunner = Callable[[Budget, int], ModelRunner]

# Rows at different positions share forwards: a chunk beside a token, then one each.
_FORWARDS = ((3, 0, 1), (1, 2, 0), (1, 1, 0), (1, 1, 1))
# A prompt, whose products and attention have kernels of their own.
_PROMPT = (1, 0, 70)


def fault(model: Model, new_runner: NewRunner, backend: Backend) -> str | None:
    try:
        got, positions = _logits(model, new_runner, _FORWARDS, mx.array)
    except Exception as error:
        return f"its forward raises {error!r}"
    logits = mx.concatenate(got)
    want = model.probe_logits[mx.array(positions), : logits.shape[1]]
    return _difference(model, backend, logits, want, "the stock model's")


def replay_fault(
    model: Model,
    new_runner: NewRunner,
    backend: Backend,
    replay: tuple[Graphs, Sampler],
    vocabulary: int,
) -> str | None:
    """The runner replays with these graphs, and their sampler takes `vocabulary` logits."""
    graphs, sampler = replay
    forwards = (*_FORWARDS, _PROMPT)
    want, _ = _logits(model, new_runner, forwards, mx.array)
    got, _ = _logits(model, new_runner, forwards, NextTokens)
    for replayed, own in zip(got, want, strict=True):
        logits, count = graphs.to_mlx(replayed), len(own)
        if difference := _difference(model, backend, logits, own, "MLX's"):
            return difference
        dials = np.tile(dials_of(Sampling(temperature=0)), (count, 1))
        batch = SamplingBatch(dials, np.zeros((count, 2), np.uint32), [None] * count, {})
        job = SamplingJob([(replayed, 0, count)], list(range(count)), batch, {}, {})
        best = np.array(logits.astype(mx.float32))[:, :vocabulary].argmax(axis=1)
        if sampler.start(job).collect().tokens != best.tolist():
            return "its samples differ from MLX's"
    return None


def _logits(
    model: Model,
    new_runner: NewRunner,
    forwards: tuple[tuple[int, ...], ...],
    tokens_of: Callable[[list[int]], Any],
) -> tuple[list[Any], list[int]]:
    """Returns each forward's logits, and all of their positions."""
    runner = new_runner(budget := Budget(2**62), model.vocabulary)
    memory = KVCacheManager(budget, runner.stores, caching=False, min_hit=1)
    rows = [Sequence(runner.stores, "") for _ in range(3)]
    rows[1].unsettled_from = 1 if runner.packed else None  # its state is not to take in the rest
    length, got, positions = max(map(sum, zip(*forwards, strict=True))), [], []
    for row in rows:
        row.tokens.extend(islice(cycle(PROBE_TOKENS), length))
        runner.batch.add(row, NO_SETTINGS)
        memory.reserve(row, length)
    try:
        for sizes in forwards:
            spans = [Span(row, size, size) for row, size in zip(rows, sizes, strict=True) if size]
            own = [span.sequence.length + at for span in spans for at in range(span.size)]
            output = runner.run(spans, tokens_of([rows[0].tokens[at] for at in own]))
            assert output.states is not None
            got.append(runner.logits(output.states))
            mx.eval(got[-1], output.effects)
            positions += own
            for span in spans:
                span.sequence.length += span.size
    finally:
        handover.synchronize()
    memory.clear()
    return got, positions


def _difference(
    model: Model, backend: Backend, logits: mx.array, want: mx.array, whose: str
) -> str | None:
    allowed = backend.tolerance
    if model.dtype != mx.float32:  # a deep model can make much of its own rounding
        allowed = min(max(0.1, 2 * model.rounding), 0.4)
    if (apart := distance(logits.astype(mx.float32), want.astype(mx.float32))) < allowed:
        return None
    return f"its logits differ from {whose} by {apart:.1%}"
