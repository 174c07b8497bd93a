"""Checks at load that a forward of ours gives the stock model's logits."""

from collections.abc import Callable

import mlx.core as mx

from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.manager import KVCacheManager, Sequence
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, Span
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model, distance


def fault(
    model: Model, new_runner: Callable[[Budget, int], ModelRunner], backend: Backend
) -> str | None:
    """Rows at different positions share forwards: a chunk beside a token, then one each."""
    runner = new_runner(budget := Budget(2**62), model.vocabulary)
    memory = KVCacheManager(budget, runner.stores, caching=False, min_hit=1)
    rows = [Sequence(runner.stores, "") for _ in range(3)]
    rows[1].unsettled_from = 1 if runner.packed else None  # its state is not to take in the rest
    got, positions = [], []
    try:
        for row in rows:
            row.tokens.extend(PROBE_TOKENS)
            runner.batch.add(row, NO_SETTINGS)
            memory.reserve(row, len(PROBE_TOKENS))
        for sizes in ((3, 0, 1), (1, 2, 0), (1, 1, 0), (1, 1, 1)):
            spans = [Span(row, size, size) for row, size in zip(rows, sizes, strict=True) if size]
            own = [span.sequence.length + at for span in spans for at in range(span.size)]
            output = runner.run(spans, mx.array([PROBE_TOKENS[at] for at in own]))
            got.append(runner.logits(output.states[-1]))
            mx.eval(got[-1], output.effects)
            positions += own
            for span in spans:
                span.sequence.length += span.size
        memory.clear()
    except Exception as error:
        return f"its forward raises {error!r}"
    logits = mx.concatenate(got).astype(mx.float32)
    want = model.probe_logits[mx.array(positions), : logits.shape[1]]
    allowed = backend.tolerance
    if model.dtype != mx.float32:  # a deep model can make much of its own rounding
        allowed = min(max(0.1, 2 * model.rounding), 0.4)
    if (apart := distance(logits, want)) < allowed:
        return None
    return f"its logits differ from the stock model's by {apart:.1%}"
