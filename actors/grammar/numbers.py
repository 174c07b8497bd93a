"""Keeps large numbers in a schema from being rounded: llguidance holds every number as a double."""

from decimal import Decimal
from typing import Any

from stepfuse.actors.grammar.shapes import subschemas

LARGEST_EXACT = 2**53
_LARGEST_BOUND = 10**18
_SIDES = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def is_exact(value: Any) -> bool:
    """Whether a JSON value keeps all its digits as doubles, read as they are or printed."""
    if isinstance(value, list | dict):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, int) or abs(value) <= LARGEST_EXACT:
        return True
    return abs(value) < 10**300 and float(value) == value == Decimal(repr(float(value)))


def check_exact(schema: Any) -> None:
    for path, node in subschemas(schema):
        for keyword in ("const", "enum", "multipleOf"):
            if not is_exact(node.get(keyword)):
                raise ValueError(f"{keyword} at {path} has an integer too large to be kept exact")


def round_bounds_inward(node: dict[str, Any]) -> None:
    """Leaves a few of the largest values out, so that rounding lets none in."""
    for keyword, side in _SIDES.items():
        bound = node.get(keyword)
        if isinstance(bound, int | float) and bound * side > _LARGEST_BOUND:
            node[keyword] = side * _LARGEST_BOUND
        elif isinstance(bound, int) and not is_exact(bound):
            node[keyword] = bound - side * (abs(bound) >> 48)
