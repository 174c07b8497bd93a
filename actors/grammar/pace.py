"""Decides where a grammar's masks are computed, from how long they have taken."""

from math import inf

QUICK_SECONDS, VERY_SLOW_SECONDS = 0.002, 0.02
QUICK_RUN, POOLED_RUN = 32, 256


class MaskPace:
    """Shared by all of a grammar's rows. Its masks begin on threads, where they delay nobody.

    A hop to a thread costs ten times a usual mask. So a grammar earns its way onto the event loop
    with a run of quick masks, and one slow mask sends it back: for good, if it is very slow.

    The pool can't tell whose mask was slow. So it takes a much longer run to get in, though that
    need only be quick on average. After a very slow call, all its grammars are timed anew.
    """

    def __init__(self) -> None:
        self._quick_masks = self._credit = 0.0

    @property
    def is_quick(self) -> bool:
        return self._quick_masks >= QUICK_RUN

    @property
    def may_pool(self) -> bool:
        return self._credit >= POOLED_RUN

    def note_mask(self, seconds: float) -> None:
        if seconds >= VERY_SLOW_SECONDS:
            self._quick_masks = self._credit = -inf
        elif self._credit > -inf:
            self._quick_masks = self._quick_masks + 1 if seconds < QUICK_SECONDS else 0
            self._credit = max(self._credit + 1 - seconds / QUICK_SECONDS, 0)

    def note_pooled_call(self, seconds: float) -> None:
        if seconds >= VERY_SLOW_SECONDS:
            self._credit = min(self._credit, 0)
