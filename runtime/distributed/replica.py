"""One rank's share of the KV and of each forward. All ranks, rank 0 too, obey the same commands.

It knows pools, copies and adapters by number, and nothing of rows or requests.
"""

from enum import IntEnum, auto
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import PoolRows
from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.codecs import PLAIN, Parts
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.cache.stores import StoreOptions
from stepfuse.runtime.cache.tensors import PoolTensors, StatePlace
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.forward import ForwardBatch, ForwardOutput
from stepfuse.runtime.models.lora import Lora
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.models.shares import ModelShare


class Command(IntEnum):
    """A change to the KV. Its first argument is a pool's number, or for `DROP` a copy's."""

    NEW = auto()
    RESIZE = auto()
    READ = auto()
    WRITE = auto()
    COPY = auto()
    ZERO = auto()
    ENCODE = auto()
    READ_STATE = auto()
    WRITE_STATE = auto()
    DROP = auto()


class WireBatch(NamedTuple):
    """A `ForwardBatch` and its tokens, as integers."""

    tokens: np.ndarray
    sizes: np.ndarray
    positions: np.ndarray
    wanted: np.ndarray
    groups: list[list[Any]]
    """Each `PoolRows` has its pool's number in place of the tensors."""
    progress: list[np.ndarray | None]
    """By group."""
    reach: np.ndarray | None
    adapters: np.ndarray | None
    """The number of each row's, or -1."""


class WholeModel(NamedTuple):
    """What all ranks know of the model before it is shared out."""

    layers: list[PooledSpec]
    """With their codecs. A layer that is cut into shards has its shard's sizes."""
    adaptable: dict[str, tuple[int, int]]

    @property
    def groups(self) -> list[PooledSpec]:
        return list(dict.fromkeys(self.layers))


class Replica:
    def __init__(
        self,
        whole: WholeModel,
        share: ModelShare,
        forward: PackedForward,
        loras: LoraWeights,
        options: StoreOptions,
    ) -> None:
        self.whole, self.forward, self.options = whole, forward, options
        self._share, self._loras = share, loras
        self._groups = [whole.groups.index(cast(PooledSpec, spec)) for spec in forward.groups]
        self._pools: dict[int, PoolTensors] = {}
        self._copies: dict[int, Parts] = {}
        self._adapters: dict[int, Lora] = {}

    def obey(self, command: int, number: int, *arguments: Any) -> None:
        """A stage ignores the pools of a group in which it has no layer."""
        if command == Command.NEW:
            self._add_pool(number, *arguments)
        elif command == Command.DROP:
            self._copies.pop(number, None)
        elif pool := self._pools.get(number):
            self._change(pool, Command(command), arguments)

    def run(self, batch: WireBatch, received: mx.array | None, passes_on: bool) -> ForwardOutput:
        """Computes this rank's part. With `passes_on`, the states are those of all tokens."""
        groups = [
            [PoolRows(self._pools[number], *rest) for number, *rest in batch.groups[at]]
            for at in self._groups
        ]
        progress = enumerate(batch.progress[at] for at in self._groups)
        slots = None if batch.adapters is None else batch.adapters.tolist()
        own = ForwardBatch(
            sequences=[],
            sizes=batch.sizes,
            positions=batch.positions,
            wanted=np.arange(len(batch.tokens)) if passes_on else batch.wanted,
            groups=groups,
            progress={group: rows for group, rows in progress if rows is not None},
            reach=batch.reach,
            adapters=slots and [str(slot) if slot >= 0 else "" for slot in slots],
            images=[],
            rope_positions=None,
            received=received,
        )
        output = self.forward.build(own, mx.array(batch.tokens, mx.int32))
        # Every rank evaluates the same arrays at once, so that their sums come in the same order.
        mx.eval(output.states, output.effects)
        return output._replace(effects=[])

    def add_adapter(self, number: int, sites: np.ndarray, tensors: tuple[mx.array, ...]) -> None:
        """`sites` has the numbers of its layers, and `tensors` two for each of those."""
        names, halves = sorted(self.whole.adaptable), map(np.array, tensors)
        whole = Lora(str(number), {names[at]: (next(halves), next(halves)) for at in sites})
        self._adapters[number] = self._share.of_adapter(whole)

    def mount(self, numbers: list[int]) -> None:
        """Forgets all other adapters."""
        self._loras.keep([self._adapters[number] for number in numbers])
        self._adapters = {number: self._adapters[number] for number in numbers}

    def _add_pool(self, number: int, group: int, is_plain: int, paged: int) -> None:
        spec = self.whole.groups[group]
        if not (layers := self.forward.groups[spec]):
            return
        kind: Any = self.options.state_tensors
        if isinstance(spec, AttentionSpec):
            kind, spec = self.options.kv_tensors, spec._replace(codec=PLAIN) if is_plain else spec
        self._pools[number] = kind(spec, layers, bool(paged))

    def _change(self, pool: PoolTensors, command: Command, arguments: Any) -> None:
        copies = self._copies
        match command, arguments:
            case Command.RESIZE, (keep, count, width):
                pool.resize(keep.tolist(), count, width)
            case Command.READ, (copy, blocks, length):
                copies[copy] = pool.read(_blocks(blocks), length)
            case Command.WRITE, (copy, blocks, length):
                pool.write(_blocks(blocks), copies[copy], length)
            case Command.COPY, (source, target, length):
                pool.copy(Block(source, 0), Block(target, 0), length)
            case Command.ZERO, (indices,):
                pool.zero(indices.tolist())
            case Command.ENCODE, (copy, plain):
                copies[copy] = pool.encoded(copies[plain])
            case Command.READ_STATE, (copy, block, place):
                recurrence = self.options.recurrence
                copies[copy] = pool.read_state(Block(block, 0), StatePlace(*place), recurrence)
            case Command.WRITE_STATE, (copy, block, length):
                pool.write_state(Block(block, 0), copies[copy], length)


def _blocks(indices: np.ndarray) -> list[Block]:
    return [Block(index, 0) for index in indices.tolist()]
