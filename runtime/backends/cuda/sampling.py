"""The sampler whose masks, truncation, noise and argmax are one kernel."""

from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cuda.kernels import kernel
from stepfuse.runtime.sampling.sampler import Sampler, SamplingBatch, mask_bytes


class KernelSampler(Sampler):
    def _pick(self, logits: Any, batch: SamplingBatch) -> Any:
        rows, vocabulary = logits.shape
        masked = any(batch.masks)
        masks = mask_bytes(batch.masks, vocabulary) if masked else np.zeros((1, 1), np.uint8)
        dials = batch.dials.astype(np.float32)
        dials[dials[:, 1] >= vocabulary, 1] = 0
        tables = (masks, dials, batch.keys)
        return kernel("sample")(
            inputs=[logits, *map(mx.array, tables)],
            template=[("T", logits.dtype), ("V", vocabulary)],
            grid=(512 * rows, 1, 1),
            threadgroup=(512, 1, 1),
            output_shapes=[(rows,)],
            output_dtypes=[mx.int32],
        )[0]
