"""Rank 0's end of a model that is shared out. To a `ModelRunner` it is the forward.

Commands wait in a list, and travel with the next message. So every rank changes its KV at the same
point between two forwards as rank 0 did.
"""

import weakref
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.config.errors import RanksLost
from stepfuse.runtime.distributed.replica import Command, Replica, WireBatch
from stepfuse.runtime.distributed.ring import Ring
from stepfuse.runtime.distributed.wire import Kind, Message
from stepfuse.runtime.models.forward import Forward, ForwardBatch, ForwardOutput


@dataclass(eq=False)
class MirroredCopy:
    """Stands for a copy of KV, of which each rank keeps its part until this is freed."""

    number: int


@dataclass
class _Answer:
    has_come: bool = False
    states: mx.array | None = None


class Leader(Forward):
    runs_ahead = False

    def __init__(self, ring: Ring, replica: Replica) -> None:
        self.replica, self._ring = replica, ring
        self.groups = Counter(replica.whole.layers)
        self.slices_slots = replica.forward.slices_slots
        self.stages = ring.size if ring.is_pipeline else 1
        self.adapters: dict[str, int] = {}
        """The number of each one that is mounted, by its hash."""
        self._commands: list[tuple[Any, ...]] = []
        self._freed: deque[int] = deque()
        """The numbers of copies that are gone. The collector may add one at any time."""
        self._spare_numbers: list[int] = []
        self._numbers = count()
        self._awaited: deque[_Answer] = deque()
        self._closed = False

    def number(self) -> int:
        """Returns one that no pool, copy or adapter has."""
        return self._spare_numbers.pop() if self._spare_numbers else next(self._numbers)

    def new_copy(self) -> MirroredCopy:
        copy = MirroredCopy(self.number())
        weakref.finalize(copy, self._freed.append, copy.number)
        return copy

    def command(self, *command: Any) -> None:
        self._drop_freed()
        self._obey(command)

    def build(self, batch: ForwardBatch, tokens: mx.array) -> ForwardOutput:
        """Also computes rank 0's part, since the other ranks wait for that."""
        ring, wire = self._ring, self._as_integers(batch, tokens)
        with ring.all_or_none():
            if ring.is_pipeline:
                self._drop_freed()
                output = self.replica.run(wire, None, passes_on=True)
                assert output.states is not None
                answer = self._ask(Kind.FORWARD, wire, output.states)
                return output._replace(states=None, arrival=partial(self._wait_for, answer))
            self._send(Kind.FORWARD, wire)
            output = self.replica.run(wire, None, passes_on=False)
        ring.watchdog.hear()
        return output

    def tell(self, kind: Kind, body: Any = None, *tensors: mx.array) -> None:
        """Sends a message, and waits until all ranks have obeyed it."""
        self._wait_for(self._ask(kind, body, *tensors))

    def begin_serving(self) -> None:
        self.tell(Kind.READY)
        self._ring.watchdog.begin_serving(self._ring.settings.timeout_seconds)

    def ping(self) -> None:
        """Shows all ranks that all are alive. It never raises."""
        if not self._closed:
            with suppress(RanksLost):
                self.tell(Kind.PING)

    def close(self) -> None:
        self._closed = True
        del self.replica

    def _as_integers(self, batch: ForwardBatch, tokens: mx.array) -> WireBatch:
        mx.eval(tokens)
        groups: list[list[Any]] = [
            [(vars(rows.tensors)["number"], *rows[1:]) for rows in pools] for pools in batch.groups
        ]
        progress = [batch.progress.get(at) for at in range(len(groups))]
        slots = None
        if batch.adapters:
            slots = np.array([self.adapters[each] if each else -1 for each in batch.adapters])
        own = batch.sizes, batch.positions, batch.wanted
        return WireBatch(np.array(tokens), *own, groups, progress, batch.reach, slots)

    def _obey(self, command: tuple[Any, ...]) -> None:
        with self._ring.all_or_none():
            self.replica.obey(*command)
        self._commands.append(command)

    def _drop_freed(self) -> None:
        while self._freed:
            self._obey((Command.DROP, number := self._freed.popleft()))
            self._spare_numbers.append(number)

    def _send(self, kind: Kind, body: Any = None, *tensors: mx.array) -> None:
        self._drop_freed()
        commands, self._commands = self._commands, []
        self._ring.send(Message(kind, (commands, body), tensors))

    def _ask(self, kind: Kind, body: Any = None, *tensors: mx.array) -> _Answer:
        """Sends what the last rank is to answer."""
        self._send(kind, body, *tensors)
        self._awaited.append(answer := _Answer())
        return answer

    def _wait_for(self, answer: _Answer) -> mx.array | None:
        """Answers come in the order of their questions."""
        while not answer.has_come:
            tensors, oldest = self._ring.receive().tensors, self._awaited.popleft()
            oldest.has_come, oldest.states = True, next(iter(tensors), None)
        return answer.states
