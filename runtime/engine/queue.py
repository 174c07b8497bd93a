"""Orders rows fairly, at a cost that doesn't grow with the number that wait. No MLX here."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

from stepfuse.runtime.engine.rows import Row

_Request = tuple[int, int, list[Row]]
"""Its priority, its number and its rows."""


class FairQueue:
    """Yields the rows that have a step. Each caller's first goes before any second.

    Among one caller's rows the lower priority goes first, and then each request's first choice
    goes before any second. Otherwise the oldest goes first.
    """

    def __init__(self) -> None:
        self._requests: dict[str, list[_Request]] = {}
        self._callers: list[tuple[int, str]] = []
        """Each caller, after the number of its first request."""

    def __iter__(self) -> Iterator[Row]:
        return _in_turns(_by_priority(self._requests[caller]) for _, caller in self._callers)

    def add(self, row: Row) -> None:
        requests, at = self._take_out(row)
        if at == len(requests) or requests[at][1] != row.open.request:
            requests.insert(at, (row.open.priority, row.open.request, []))
        requests[at][2].append(row)
        self._put_back(row.open.caller, requests)

    def remove(self, row: Row) -> None:
        requests, at = self._take_out(row)
        requests[at][2].remove(row)
        if not requests[at][2]:
            del requests[at]
        self._put_back(row.open.caller, requests)

    def _take_out(self, row: Row) -> tuple[list[_Request], int]:
        """Returns the requests of the row's caller, and the place for its own among them."""
        if requests := self._requests.pop(row.open.caller, []):
            del self._callers[bisect_left(self._callers, (requests[0][1], row.open.caller))]
        return requests, bisect_left(requests, (row.open.priority, row.open.request))

    def _put_back(self, caller: str, requests: list[_Request]) -> None:
        if requests:
            self._requests[caller] = requests
            insort(self._callers, (requests[0][1], caller))


def _by_priority(requests: list[_Request]) -> Iterator[Row]:
    return chain.from_iterable(
        _in_turns(filter(_has_step, rows) for _, _, rows in level)
        for _, level in groupby(requests, itemgetter(0))
    )


def _has_step(row: Row) -> bool:
    return row.step is not None


def _in_turns(lines: Iterable[Iterator[Row]]) -> Iterator[Row]:
    """Yields each line's first, then each one's second, and so on. It reads no more than that."""
    while lines:
        longer = []
        for line in lines:
            if row := next(line, None):
                yield row
                longer.append(line)
        lines = longer
