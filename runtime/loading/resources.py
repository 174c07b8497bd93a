"""What all of a runtime's engines share on the device thread: memory, and the disk cache."""

import gc
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import mlx.core as mx

from stepfuse.config.errors import ModelError
from stepfuse.config.long_work import off_thread, pause
from stepfuse.config.settings import Settings, byte_count
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.disk import DiskCache, ModelDiskCache
from stepfuse.runtime.cache.shared_budget import SharedBudget
from stepfuse.runtime.engine.messages import MemoryNeed, NoRoomForModel
from stepfuse.runtime.models.footprint import Footprint, peak_bytes, require_room, size_text


class SharedResources:
    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        """Closing `stack`, after the last engine, undoes all that this has set."""
        self._memory, self._stack, self._backend = settings.memory, stack, current_backend()
        self._disk: DiskCache | None = None
        # Set before loading, or MLX would keep each layer's stored weights beside the new ones.
        stack.callback(mx.set_cache_limit, mx.set_cache_limit(self._backend.spare_bytes))
        stack.enter_context(self._backend.serving())
        limit, most_kv, share = self._memory.budget, self._memory.kv_budget, self._backend.kv_share
        self._most_kv = None if most_kv is None else byte_count(most_kv)
        self.budget: SharedBudget | None = None
        """None for a lone model with no `memory.budget`, which takes what it finds free."""
        if limit is not None or settings.models:
            self.budget = SharedBudget(
                int(self._backend.default_budget() / share) if limit is None else byte_count(limit),
                share if limit is None and most_kv is None else 1,
                self._most_kv or math.inf,
            )

    def make_room(self, need: MemoryNeed) -> None:
        """Evicts cached prefixes as needed. Raises NoRoomForModel if that isn't enough."""

        def is_free() -> bool:
            self._backend.give_back_memory()
            return self._backend.free_memory().size >= need.peak

        if (
            (budget := self.budget)
            and budget.weights
            and not budget.make_room(need.weights, is_free)
        ):
            over = budget.weights - need.beside
            raise NoRoomForModel(
                f"its weights take {size_text(need.weights)}, other models' take "
                f"{size_text(budget.weights)}, and memory.budget is {size_text(budget.limit)}",
                need,
                int(over) if over > 0 else max(-budget.kv_free(need.weights), 1),
            )

    @contextmanager
    def holding(self, parts: list[Footprint], dtype: mx.Dtype) -> Iterator[int]:
        """Refuses weights that don't fit, and otherwise counts them meanwhile. Gives their size."""
        weights, budget = sum(part.held for part in parts), self.budget
        beside = budget.limit - weights if budget else math.inf
        need = MemoryNeed(weights, peak_bytes(parts), beside)
        fits_alone = not budget or need.weights < budget.limit
        if fits_alone:
            self.make_room(need)
        if fits_alone or self._memory.budget is None:
            require_room(parts, dtype, self._backend)
        if budget and not fits_alone:
            raise ModelError(
                f"the model doesn't fit: its weights take {size_text(need.weights)}, and "
                f"memory.budget is {size_text(budget.limit)}"
            )
        with self.counting(need.weights):
            yield need.weights

    def counting(self, weights: int) -> AbstractContextManager[None]:
        """Counts weights that are known to fit."""
        return self.budget.holding(weights) if self.budget else nullcontext()

    def give_back(self) -> None:
        """Returns to the system what a model that is gone has left."""
        pause()
        # Making a layer draws lazy random weights, and the generator's state keeps each such draw.
        mx.eval(mx.random.state)
        gc.collect()
        pause()
        mx.synchronize()
        mx.clear_cache()
        self._backend.give_back_memory()

    def kv_budget(self, weights: int) -> Budget:
        """Returns the budget of a model that has just been read, as if it were alone."""
        if self.budget:
            limit = self.budget.kv_limit(weights)
        else:
            limit = self._most_kv or self._backend.default_budget()
        return Budget(limit, self._backend.device.copy_bytes)

    def disk(self, key: str) -> ModelDiskCache:
        if self._disk is None:
            folder = Path(self._memory.prefix_cache_dir or "").expanduser()
            limit = byte_count(self._memory.prefix_cache_dir_size)
            self._disk = off_thread(partial(DiskCache, folder, limit))
            self._stack.callback(self._disk.close)
        return ModelDiskCache(self._disk, key)
