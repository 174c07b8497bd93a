"""The sampler whose masks, truncation, noise and argmax are one kernel."""

from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cuda.kernels import kernel
from stepfuse.runtime.sampling.sampler import (
    Draw,
    Sampler,
    heat_of,
    mask_bytes,
    min_p_gap,
    noise_keys,
)


class KernelSampler(Sampler):
    def _pick(self, logits: Any, draws: list[Draw]) -> Any:
        rows, vocabulary = logits.shape
        masked = any(draw.mask for draw in draws)
        masks = mask_bytes(draws, vocabulary) if masked else np.zeros((1, 1), np.uint8)
        dials = [
            (heat_of(s), s.top_k if s.top_k < vocabulary else 0, s.top_p, min_p_gap(s))
            for s in (draw.row.sampling for draw in draws)
        ]
        tables = (masks, np.array(dials, np.float32), noise_keys(draws))
        return kernel("sample")(
            inputs=[logits, *map(mx.array, tables)],
            template=[("T", logits.dtype), ("V", vocabulary)],
            grid=(512 * rows, 1, 1),
            threadgroup=(512, 1, 1),
            output_shapes=[(rows,)],
            output_dtypes=[mx.int32],
        )[0]
