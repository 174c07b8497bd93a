"""Checks at load that a forward of ours gives the stock model's logits."""

import mlx.core as mx

from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.manager import KVCacheManager, Sequence
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.models.own_cache import OwnCacheForward
from stepfuse.runtime.models.packed import PackedForward, Span


def fault(
    model: Model, forward: PackedForward | OwnCacheForward, stores: list[Store]
) -> str | None:
    """Rows at different positions share forwards: a chunk beside a token, then one each."""
    memory = KVCacheManager(Budget(0), stores, caching=False, min_hit=1)
    rows = [Sequence(stores, "") for _ in range(3)]
    got, positions = [], []
    try:
        for row in rows:
            row.tokens.extend(PROBE_TOKENS)
            memory.reserve(row, len(PROBE_TOKENS))
        for sizes in ((3, 0, 1), (1, 2, 0), (1, 1, 0), (1, 1, 1)):
            spans = [Span(row, size, size) for row, size in zip(rows, sizes, strict=True) if size]
            own = [row.length + at for row, size, *_ in spans for at in range(size)]
            graph = forward.build(spans, mx.array([PROBE_TOKENS[at] for at in own]))
            assert graph.logits is not None
            mx.eval(graph.everything)
            got.append(graph.logits[:, : model.vocabulary])
            positions += own
            for row, size, *_ in spans:
                row.length += size
        memory.clear()
    except Exception as error:
        return f"its forward raises {error!r}"
    logits = mx.concatenate(got).astype(mx.float32)
    want = model.probe_logits[mx.array(positions), : logits.shape[1]]
    logits, want = (mx.where(mx.isinf(want), 0, each) for each in (logits, want))  # ruled out
    distance = float(mx.linalg.norm(logits - want) / mx.linalg.norm(want))
    exact = model.dtype == mx.float32 and mx.default_device() == mx.cpu
    if distance < (1e-3 if exact else 0.1):
        return None
    return f"its logits differ from the stock model's by {distance:.1%}"
