"""The sampler whose masks, truncation, noise and argmax are one kernel."""

from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cuda.kernels import launch
from stepfuse.runtime.sampling.sampler import Sampler, SamplingBatch, mask_bytes


class KernelSampler(Sampler):
    def _pick(self, logits: Any, batch: SamplingBatch) -> Any:
        rows, vocabulary = logits.shape
        masked = any(batch.masks)
        masks = mask_bytes(batch.masks, vocabulary) if masked else np.zeros((1, 1), np.uint8)
        dials = batch.dials.astype(np.float32)
        dials[dials[:, 1] >= vocabulary, 1] = 0
        tables = (masks, dials, batch.keys)
        return launch(
            "sample",
            [logits, *map(mx.array, tables)],
            [((rows,), mx.int32)],
            blocks=(rows, 1),
            threads=512,
            T=logits.dtype,
            V=vocabulary,
        )[0]
