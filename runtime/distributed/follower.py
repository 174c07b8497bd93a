"""The loop of every rank but the first: it obeys rank 0's messages, and passes them on."""

from collections.abc import Callable
from typing import NoReturn

from stepfuse.runtime.distributed.replica import Replica, WireBatch
from stepfuse.runtime.distributed.ring import Ring
from stepfuse.runtime.distributed.wire import Kind, Message


def obey_messages(ring: Ring, replica: Replica, rest: Callable[[], None]) -> NoReturn:
    """Ends with Stopped or RanksLost. `rest` gives spare memory back."""
    pings = 0
    while True:
        message = ring.receive()
        with ring.all_or_none():
            _obey(ring, replica, message)
            pings = pings + 1 if message.kind is Kind.PING else 0
            if pings == 2:
                rest()


def _obey(ring: Ring, replica: Replica, message: Message) -> None:
    kind, (commands, body), tensors = message
    is_tensor_forward = kind is Kind.FORWARD and not ring.is_pipeline
    if is_tensor_forward and not ring.is_last:
        ring.send(message)
    for command in commands:
        replica.obey(*command)
    if kind is Kind.FORWARD:
        passes_on = ring.is_pipeline and not ring.is_last
        states = replica.run(WireBatch(*body), next(iter(tensors), None), passes_on).states
        tensors = () if states is None else (states,)
    elif kind is Kind.ADAPTER:
        replica.add_adapter(body[0], body[1], tensors)
    elif kind is Kind.MOUNT:
        replica.mount(body)
    elif kind is Kind.READY:
        ring.watchdog.begin_serving(ring.settings.timeout_seconds)
    if is_tensor_forward:
        return
    if ring.is_last:
        ring.send(Message(kind, None, tensors if kind is Kind.FORWARD else ()))
    else:
        ring.send(message._replace(tensors=tensors))
