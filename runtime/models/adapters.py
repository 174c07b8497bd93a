"""Applies each token's own adapter inside a shared forward.

All mounted adapters of a layer are stacked along their ranks. A token's product with the stack is
zeroed outside its adapter's ranks, so any mix of adapters costs two products a layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.portable.linear import Projection, input_size
from stepfuse.runtime.models.lora import Lora, site_name
from stepfuse.runtime.models.projections import Projector

Site = tuple[str, ...]
"""Layers that read one input, and whose outputs lie side by side."""


class Adapters(Protocol):
    """Where a model's adapters are mounted: in this process, or on all ranks."""

    shapes: dict[str, tuple[int, int]]
    """The inputs and outputs of each layer that an adapter may change."""

    def keep(self, adapters: list[Lora]) -> None:
        """Mounts exactly these."""


class _Stack(NamedTuple):
    down: Projection
    up: Projection
    owners: tuple[int, ...]
    """The slot of each rank."""
    slots: mx.array
    """The same on the device."""


class LoraWeights:
    def __init__(self, model: Any, projector: Projector) -> None:
        self.version = 0
        """Changes with the stacks, which a compiled step holds as constants."""
        self.shapes = adaptable_shapes(model)
        self._projector = projector
        self._slots: dict[str, int] = {}
        self._sites: list[Site] = []
        self._stacks: dict[Site, _Stack] = {}
        self._tokens: mx.array | None = None
        self._masks: dict[tuple[int, ...], mx.array] = {}

    @staticmethod
    def none(dtype: mx.Dtype, backend: Backend) -> "LoraWeights":
        """For a network that no adapter is ever mounted on."""
        return LoraWeights(nn.Module(), Projector(dtype, backend))

    def site(self, *modules: str) -> Site:
        self._sites.append(tuple(map(site_name, modules)))
        return self._sites[-1]

    def wrap(self, model: Any) -> None:
        """Make each of a stock model's linear layers a site."""
        loras = self
        adapted: dict[type, type] = {}

        def call(layer: Any, x: mx.array) -> mx.array:
            return loras.added(vars(layer)["site"], x, type(layer).__mro__[1].__call__(layer, x))

        for name, layer in adaptable(model):
            stock = type(layer)
            adapted.setdefault(stock, type(stock.__name__, (stock,), {"__call__": call}))
            vars(layer)["site"], layer.__class__ = self.site(name), adapted[stock]

    def keep(self, adapters: list[Lora]) -> None:
        """Mount exactly these. If this raises, nothing has changed."""
        stacks = {site: stack for site in self._sites if (stack := self._stack(site, adapters))}
        self._stacks, self.version = stacks, self.version + 1
        self._slots = {adapter.hash: slot for slot, adapter in enumerate(adapters)}

    def slot(self, adapter: str) -> int:
        return self._slots[adapter] if adapter else -1

    @contextmanager
    def applying(self, slots: mx.array | None) -> Iterator[None]:
        """`slots` has each token's. None means that no token has an adapter."""
        self._tokens = slots
        try:
            yield
        finally:
            self._tokens, self._masks = None, {}

    @property
    def mounted(self) -> bool:
        return bool(self._slots)

    @property
    def in_use(self) -> bool:
        """Whether any token of the forward that is being built has an adapter."""
        return self._tokens is not None

    def changes(self, site: Site) -> bool:
        return self.in_use and site in self._stacks

    def added(self, site: Site, x: mx.array, y: mx.array) -> mx.array:
        if self._tokens is None or not (stack := self._stacks.get(site)):
            return y
        if stack.owners not in self._masks:
            mask = self._tokens[:, None] == stack.slots
            self._masks[stack.owners] = mask.astype(self._projector.dtype)
        flat = x if x.ndim == 2 else mx.contiguous(x.reshape(-1, x.shape[-1]))
        low = stack.down(flat.astype(self._projector.dtype)) * self._masks[stack.owners]
        return y + stack.up(low).reshape(y.shape).astype(y.dtype)

    def _stack(self, site: Site, adapters: list[Lora]) -> _Stack | None:
        widths = [self.shapes[name][1] for name in site]
        downs, ups, owners = [], [], []
        for slot, adapter in enumerate(adapters):
            for at, name in enumerate(site):
                if name in adapter.sites:
                    down, up = adapter.sites[name]
                    downs.append(down)
                    ups.append(np.pad(up, ((sum(widths[:at]), sum(widths[at + 1 :])), (0, 0))))
                    owners += [slot] * len(down)
        if not owners:
            return None
        spare = -len(owners) % 8  # the product kernels take whole vectors
        down = np.pad(np.concatenate(downs), ((0, spare), (0, 0)))
        up = np.pad(np.concatenate(ups, axis=1), ((0, 0), (0, spare)))
        owners += [-2] * spare
        return _Stack(self._product(down), self._product(up), tuple(owners), mx.array(owners))

    def _product(self, weight: np.ndarray) -> Projection:
        layer = nn.Linear(1, 1, bias=False)
        layer.weight = mx.array(weight)
        return self._projector.joined([layer])


def adaptable_shapes(model: Any) -> dict[str, tuple[int, int]]:
    """Returns the inputs and outputs of each layer that an adapter may change."""
    return {site_name(name): _shape(layer) for name, layer in adaptable(model)}


def adaptable(model: Any) -> list[tuple[str, Any]]:
    """The output head is left out, as it sees only some of a forward's tokens."""
    linear = (nn.Linear, nn.QuantizedLinear)
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, linear) and any(part.isdecimal() for part in name.split("."))
    ]


def _shape(layer: Any) -> tuple[int, int]:
    return input_size(layer), layer.weight.shape[-2]
