"""The form of a message between ranks: nested integers in one array, and then any tensors."""

import operator
from collections.abc import Iterator
from enum import IntEnum, auto
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

FRAME = 256
"""A receiver must know a size. It first takes this many integers, and the first counts the rest."""
_NONE, _INTEGER, _LIST = -1, -2, -3
"""A node begins with one of these, or with the number of an array's axes."""
_TYPES = (mx.float32, mx.bfloat16, mx.float16)


class Kind(IntEnum):
    GATHER = auto()
    """Each rank adds its values."""
    GATHERED = auto()
    READY = auto()
    """The model has warmed up, so from now on nothing takes long."""
    PING = auto()
    FORWARD = auto()
    ADAPTER = auto()
    """One adapter's weights."""
    MOUNT = auto()
    STOP = auto()


class Message(NamedTuple):
    kind: Kind
    body: Any = None
    """None, an integer of 32 bits, a NumPy array of those, or a list or tuple of any of these."""
    tensors: tuple[mx.array, ...] = ()


def encode(message: Message) -> np.ndarray:
    """Returns at least a frame. It describes the tensors, which travel after it."""
    forms = [(_TYPES.index(each.dtype), each.shape) for each in message.tensors]
    ints = np.concatenate([[0], *_flattened((message.kind, message.body, forms))]).astype(np.int32)
    ints[0] = rest = max(len(ints) - FRAME, 0)
    return np.pad(ints, (0, FRAME + rest - len(ints)))


def decode(ints: np.ndarray) -> tuple[Kind, Any, list[tuple[list[int], mx.Dtype]]]:
    """Returns the kind, the body, and each tensor's shape and type. Tuples have become lists."""
    (kind, body, forms), _ = _node(ints, 1)
    return Kind(kind), body, [(shape, _TYPES[dtype]) for dtype, shape in forms]


def _flattened(node: Any) -> Iterator[Any]:
    if node is None:
        yield [_NONE]
    elif isinstance(node, np.ndarray):
        yield [node.ndim, *node.shape]
        yield node.ravel().astype(np.int32, casting="same_kind")
    elif isinstance(node, list | tuple):
        yield [_LIST, len(node)]
        for each in node:
            yield from _flattened(each)
    else:
        yield [_INTEGER, operator.index(node)]


def _node(ints: np.ndarray, at: int) -> tuple[Any, int]:
    """Also returns where the next one begins."""
    tag, at = int(ints[at]), at + 1
    if tag == _NONE:
        return None, at
    if tag == _INTEGER:
        return int(ints[at]), at + 1
    if tag == _LIST:
        nodes, count, at = [], int(ints[at]), at + 1
        for _ in range(count):
            node, at = _node(ints, at)
            nodes.append(node)
        return nodes, at
    shape, at = ints[at : at + tag].tolist(), at + tag
    return ints[at : at + prod(shape)].reshape(shape), at + prod(shape)
