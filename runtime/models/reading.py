"""Reads weights from the disk before anything is computed from them.

MLX reads a tensor only when it is first needed. On Metal, the GPU's work then waits for the disk,
and macOS kills a command buffer that waits too long. So each tensor is evaluated alone first, as
the file has it. A model's parameters won't do: stacked experts, for one, are already GPU work.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx

from stepfuse.config.progress import stage

Tensors = dict[str, mx.array]

ENCODER_TENSOR = re.compile(r"vision|visual|audio|connector|multi_modal_projector")
"""Is found in the name of a tensor that only images or sound need."""

# Enough for MLX's reading threads to share, and little enough to report often.
_BATCH_BYTES = 2**26
_watching = threading.RLock()


@contextmanager
def watching_files(
    opened: Callable[[Tensors], None], given: Callable[[Tensors], Tensors] = dict
) -> Iterator[None]:
    """Meanwhile, `opened` gets the unread tensors of each file that this thread opens, and whoever
    opened it gets what `given` makes of them.

    Neither mlx-lm nor mlx-vlm shows them before it has built on them.
    """
    thread = threading.get_ident()
    with _watching:
        stock: Any = mx.load

        def load(*args: Any, **kwargs: Any) -> Any:
            tensors = stock(*args, **kwargs)
            if threading.get_ident() == thread and isinstance(tensors, dict):
                opened(dict(tensors))
                return given(tensors)
            return tensors

        with mock.patch.object(mx, "load", load):
            yield


def read(tensors: list[mx.array], name: str) -> None:
    """Empties the list as it goes, so that a tensor which the model dropped is freed at once."""
    with stage(name, sum(tensor.nbytes for tensor in tensors)) as advance:
        while tensors:
            batch, size = [], 0
            while tensors and size < _BATCH_BYTES:
                batch.append(tensors.pop())
                size += batch[-1].nbytes
            mx.eval(batch)
            advance(size)


def read_encoder(tensors: Tensors) -> None:
    if own := [tensor for name, tensor in tensors.items() if ENCODER_TENSOR.search(name)]:
        read(own, "loading the vision encoder")
