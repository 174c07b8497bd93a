"""Passes messages around the ranks. Each starts at rank 0, and goes from one rank to the next."""

import selectors
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from stepfuse.config.errors import ModelError, RanksLost
from stepfuse.config.settings import DistributedSettings
from stepfuse.runtime.distributed.group import Group, let_sleep
from stepfuse.runtime.distributed.watchdog import Watchdog, is_closed
from stepfuse.runtime.distributed.wire import FRAME, Kind, Message, decode, encode

# MLX sends a larger sum, for each rank, both ways around the ring. A thread that sleeps in a
# receive then holds up its own send.
_ONE_WAY_BYTES = 2**19


class Stopped(BaseException):
    """Rank 0 has closed the model, or has given up loading it."""


class Ring:
    """One model's use of a group. Only the thread that made it may call it."""

    def __init__(
        self, group: Group, settings: DistributedSettings, on_lost: Callable[[RanksLost], None]
    ) -> None:
        self.group, self.settings = group, settings
        self.rank: int = group.ring.rank()
        self.size: int = group.ring.size()
        self.is_last, self.is_pipeline = self.rank == self.size - 1, settings.split == "pipeline"
        self.watchdog = Watchdog(group, settings.start_seconds, on_lost)
        # In a pipeline all ranks may send at once, and none would receive if it waited for that.
        self._receiving = mx.default_stream(mx.Device(mx.cpu))
        self._sending = mx.new_stream(mx.Device(mx.cpu)) if self.is_pipeline else self._receiving
        self._selector = selectors.DefaultSelector()
        for each in group.left:
            self._selector.register(each, selectors.EVENT_READ)
        # A GPU's sums come back soonest if a spare core spins for them.
        self._sleeps = self.is_pipeline or mx.default_device() == mx.cpu
        let_sleep(group, self._sleeps)

    def send(self, message: Message) -> None:
        mx.eval(parts := [*_frames(encode(message)), *map(mx.contiguous, message.tensors)])
        to, group = (self.rank + 1) % self.size, self.group.ring
        with self.all_or_none():
            for part in parts:  # one at a time, since MLX may run a list in any order
                sent = mx.distributed.send(part, to, group=group, stream=self._sending)
                (mx.async_eval if self.is_pipeline else mx.eval)(sent)

    def receive(self) -> Message:
        """Sleeps until one comes. If it says to stop, it is passed on, and Stopped is raised."""
        with self.all_or_none():
            self._selector.select()
            if any(map(is_closed, self.group.left)):
                raise RanksLost(f"the connection to rank {(self.rank - 1) % self.size} was lost")
            ints = np.array(self._part([FRAME], mx.int32))
            if rest := int(ints[0]):
                ints = np.concatenate([ints, np.array(self._part([rest], mx.int32))])
            kind, body, forms = decode(ints)
            message = Message(kind, body, tuple(self._part(*form) for form in forms))
        self.watchdog.hear()
        if kind is Kind.STOP:
            self.watchdog.close()
            if self.rank:
                self.send(message)
            mx.synchronize(self._sending)
            raise Stopped
        return message

    def summed(self, x: mx.array) -> mx.array:
        """Returns the sum of all ranks' `x`."""
        rows = max(len(x) * (_ONE_WAY_BYTES * self.size - 1) // x.nbytes, 1)
        if not self._sleeps or len(x) <= rows:
            return mx.distributed.all_sum(x, group=self.group.sums)
        pieces = (x[at : at + rows] for at in range(0, len(x), rows))
        return mx.concatenate([mx.distributed.all_sum(y, group=self.group.sums) for y in pieces])

    def gather(self, values: Sequence[int] = ()) -> list[list[int]]:
        """Waits for all ranks, and returns each one's values.

        If one has given up, rank 0 raises a ModelError, and the others wait to be stopped.
        """
        own = np.array(values, np.int64).view(np.int32)
        earlier = self.receive().body if self.rank else []
        self.send(Message(Kind.GATHER, [*earlier, own]))
        if self.rank:
            self.send(result := self.receive())
        else:
            result = self.receive()._replace(kind=Kind.GATHERED)
            if failed := [at for at, each in enumerate(result.body) if each is None]:
                raise ModelError(f"rank {failed[0]} couldn't load: its log says why")
            self.send(result)
            self.receive()
        return [each.copy().view(np.int64).tolist() for each in result.body]

    def give_up(self, earlier: list[Any]) -> NoReturn:
        """Answers a gather that has come with the `earlier` ranks' values. Ends with Stopped."""
        self.send(Message(Kind.GATHER, [*earlier, None]))
        while True:
            self.receive()

    def stop(self) -> None:
        """For rank 0. Waits until all ranks have heard it, past any answers that nobody took."""
        self.send(Message(Kind.STOP))
        with suppress(Stopped):
            while True:
                self.receive()

    def close(self) -> None:
        self.watchdog.close()
        self._selector.close()

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """For work that the other ranks count on. If it fails, they can't go on together."""
        self.watchdog.check()
        try:
            yield
        except Exception as error:
            reason = f"rank {self.rank} failed: {str(error) or type(error).__name__}"
            if str(error).startswith("[ring]"):
                reason = "the connection to another rank was lost"
            self.watchdog.lose(str(error) if isinstance(error, RanksLost) else reason)
            raise RanksLost(self.watchdog.lost) from error

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """Waits for all ranks, and is then `all_or_none`. Waiting in a sum would spin."""
        self.gather()
        with self.all_or_none():
            yield

    def _part(self, shape: list[int], dtype: mx.Dtype) -> mx.array:
        source, group = (self.rank - 1) % self.size, self.group.ring
        mx.eval(
            part := mx.distributed.recv(shape, dtype, source, group=group, stream=self._receiving)
        )
        return part


def _frames(ints: np.ndarray) -> list[mx.array]:
    return [mx.array(part) for part in (ints[:FRAME], ints[FRAME:]) if len(part)]
