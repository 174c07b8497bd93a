"""Computes a text's whole distributions, which no step returns, to measure KV schemes with."""

from array import array

import mlx.core as mx
import numpy as np

from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, Span


def teacher_forced(engine: Engine, tokens: list[int]) -> tuple[np.ndarray, float]:
    """Each position's logprobs, and the KV bytes that a token then takes."""
    runner, parts = engine.target.runner, []
    sequence = Sequence(runner.stores, "", array("i", tokens))
    runner.batch.add(sequence, NO_SETTINGS)
    while sequence.behind:
        size = engine.target.scheduler.before_border(sequence, min(sequence.behind, 128))
        if not engine.memory.reserve(sequence, len(tokens)):
            raise MemoryError("the text doesn't fit in memory.kv_budget")
        chunk = mx.array(tokens[sequence.length : sequence.length + size], mx.int32)
        output = runner.run([Span(sequence, size, size)], chunk)
        mx.eval(output.effects)
        assert output.states is not None
        logits = np.array(runner.logits(output.states).astype(mx.float32))
        del output
        logits -= logits.max(axis=1, keepdims=True)
        parts.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
        sequence.length += size
    held = runner.stores[0].bytes_for(len(tokens))
    if runner.packed:
        held = sum(table.pool.bytes_of(table.blocks) for table in sequence.block_tables)
    runner.batch.remove(sequence)
    engine.memory.release(sequence)
    return np.concatenate(parts), held / len(tokens)
