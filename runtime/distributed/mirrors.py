"""What rank 0 has in place of a pool's tensors and of LoRA weights. Each call reaches all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.cache.tensors import StatePlace
from stepfuse.runtime.distributed.leader import Leader, MirroredCopy
from stepfuse.runtime.distributed.replica import Command
from stepfuse.runtime.distributed.wire import Kind
from stepfuse.runtime.models.lora import Lora


@dataclass
class MirroredKind:
    """The `TensorsKind` of one group of layers."""

    leader: Leader
    group: int
    fixed: bool

    def __call__(self, spec: PooledSpec, layers: int, paged: bool) -> "MirroredTensors":
        is_plain = spec != self.leader.replica.whole.groups[self.group]  # before the KV's border
        self.leader.command(
            Command.NEW, number := self.leader.number(), self.group, is_plain, paged
        )
        return MirroredTensors(self.leader, number)


@dataclass
class MirroredTensors:
    leader: Leader
    number: int

    def resize(self, keep: Sequence[int], blocks: int, width: int) -> None:
        self._command(Command.RESIZE, np.array(keep, int), blocks, width)

    def read(self, blocks: Sequence[Block], length: int) -> MirroredCopy:
        return self._copy(Command.READ, _indices(blocks), length)

    def write(self, blocks: Sequence[Block], copy: MirroredCopy, length: int) -> None:
        self._command(Command.WRITE, copy.number, _indices(blocks), length)

    def copy(self, source: Block, target: Block, length: int) -> None:
        self._command(Command.COPY, source.index, target.index, length)

    def zero(self, indices: Sequence[int]) -> None:
        self._command(Command.ZERO, np.array(indices, int))

    def encoded(self, copy: MirroredCopy) -> MirroredCopy:
        return self._copy(Command.ENCODE, copy.number)

    def read_state(self, block: Block, place: StatePlace, _recurrence: object) -> MirroredCopy:
        return self._copy(Command.READ_STATE, block.index, place)

    def write_state(self, block: Block, copy: MirroredCopy, length: int) -> None:
        self._command(Command.WRITE_STATE, copy.number, block.index, length)

    def _command(self, command: Command, *arguments: Any) -> None:
        self.leader.command(command, self.number, *arguments)

    def _copy(self, command: Command, *arguments: Any) -> MirroredCopy:
        copy = self.leader.new_copy()
        self._command(command, copy.number, *arguments)
        return copy


class MirroredAdapters:
    def __init__(self, leader: Leader) -> None:
        self._leader, self.shapes = leader, leader.replica.whole.adaptable

    def keep(self, adapters: list[Lora]) -> None:
        """Mounts exactly these on all ranks. One that they have already isn't sent again."""
        leader, known = self._leader, self._leader.adapters
        numbers = {
            each.hash: known[each.hash] if each.hash in known else self._add(each)
            for each in adapters
        }
        leader.replica.mount(list(numbers.values()))
        leader.adapters = numbers
        leader.tell(Kind.MOUNT, list(numbers.values()))

    def _add(self, adapter: Lora) -> int:
        leader, places = self._leader, {name: at for at, name in enumerate(sorted(self.shapes))}
        number, sites = leader.number(), np.array([places[name] for name in adapter.sites])
        tensors = tuple(mx.array(half) for pair in adapter.sites.values() for half in pair)
        leader.replica.add_adapter(number, sites, tensors)
        leader.tell(Kind.ADAPTER, (number, sites), *tensors)
        return number


def _indices(blocks: Sequence[Block]) -> np.ndarray:
    return np.array([block.index for block in blocks], int)
