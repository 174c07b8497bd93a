"""One memory budget over several models' weights and KV. No MLX here."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepfuse.runtime.cache.manager import KVCacheManager


class SharedBudget:
    """KV may take `kv_share` of what the loaded weights leave of `limit`, up to `most_kv`."""

    def __init__(self, limit: int, kv_share: float = 1, most_kv: float = math.inf) -> None:
        self.limit, self._kv_share, self._most_kv = limit, kv_share, most_kv
        self.weights = 0
        self._managers: list[KVCacheManager] = []

    def kv_limit(self, weights: int) -> int:
        """Returns the most that KV may take beside this many bytes of weights."""
        return int(min(math.floor((self.limit - weights) * self._kv_share), self._most_kv))

    def kv_free(self, more_weights: int = 0) -> int:
        used = sum(manager.budget.used for manager in self._managers)
        return self.kv_limit(self.weights + more_weights) - used

    def make_room(self, weights: int, also: Callable[[], bool] = lambda: True) -> bool:
        """Evicts cached prefixes until more weights fit, and `also` holds.

        Returns False if a model or a running row is in the way.
        """
        if self.weights + weights > self.limit:
            return False
        while self.kv_free(weights) < 0 or not also():
            by_age = sorted(self._managers, key=lambda manager: manager.prefixes.oldest_use)
            if not any(manager.shed_prefixes() for manager in by_age):
                return self.kv_free(weights) >= 0 and also()  # they have been trimmed, too
        return True

    @contextmanager
    def holding(self, weights: int) -> Iterator[None]:
        self.weights += weights
        try:
            yield
        finally:
            self.weights -= weights

    @contextmanager
    def shared_with(self, manager: KVCacheManager) -> Iterator[None]:
        """Meanwhile its KV counts, and it and the others can evict each other's prefixes."""
        manager.budget.shared_free = self.kv_free
        self._set_managers([*self._managers, manager])
        try:
            yield
        finally:
            self._set_managers([each for each in self._managers if each is not manager])

    def _set_managers(self, managers: list[KVCacheManager]) -> None:
        self._managers = managers
        for manager in managers:
            manager.neighbours = [each for each in managers if each is not manager]
