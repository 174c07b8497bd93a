"""The stages of a reply, and the markers with which a model passes from one to the next.

All text here is in symbols (see `Vocabulary.symbols`). So a marker that has a token of its own is
not found where the model spells it out.
"""

from enum import IntEnum, auto
from functools import cached_property

from stepfuse.actors.vocabulary import FIRST_MARK, Vocabulary


class Stage(IntEnum):
    START = auto()
    """A marker may come at once and decide the next stage. Any other text is content."""
    AFTER_REASONING = auto()
    """As START, but the template's whitespace may come first, and reasoning may not."""
    REOPENING = auto()
    """As START, but reasoning may not come."""
    REASONING = auto()
    CONTENT = auto()
    FRAMED_CONTENT = auto()
    """Content that a marker began, and that another may end."""
    CALLS = auto()

    @property
    def is_opening(self) -> bool:
        return self <= Stage.REOPENING


class Marker:
    def __init__(
        self,
        symbols: str,
        leads_to: Stage,
        vocabulary: Vocabulary,
        follows: str = "",
        kept: int = 0,
    ) -> None:
        """A token may run past the marker's end only into the text that `follows` it. The marker's
        last `kept` symbols belong to the next stage."""
        self.symbols, self.leads_to, self.follows, self.kept = symbols, leads_to, follows, kept
        self._vocabulary = vocabulary
        self._overshooting: dict[str, frozenset[int]] = {}

    def agrees(self, text: str) -> bool:
        """Whether a text is a beginning of this marker and of what may follow it."""
        if self.leads_to in (Stage.REASONING, Stage.FRAMED_CONTENT) and text.startswith(
            self.symbols
        ):
            return True
        return (self.symbols + self.follows).startswith(text)

    def next_token(self, seen: str) -> int:
        return self._vocabulary.tokens_of(self.symbols[len(seen) :] + self.follows)[0]

    def overshooting(self, held: str) -> frozenset[int]:
        """The tokens that would complete the marker after `held`, and run on into other text."""
        if held not in self._overshooting:
            symbols = self._vocabulary.symbols
            rests = {t: (held + symbols[t]).partition(self.symbols)[2] for t in self._may_overshoot}
            self._overshooting[held] = frozenset(
                token for token, rest in rests.items() if not self.follows.startswith(rest)
            )
        return self._overshooting[held]

    @cached_property
    def _may_overshoot(self) -> list[int]:
        last = self.symbols[-1]
        if ord(last) >= FIRST_MARK:
            return []
        return [token for token, own in enumerate(self._vocabulary.symbols) if last in own[:-1]]


def overlap_start(text: str, marker: str) -> int:
    """Where the longest end of `text` begins that `marker` begins with."""
    at = max(len(text) - len(marker), -1)
    while (at := text.find(marker[0], at + 1)) >= 0:
        if marker.startswith(text[at:]):
            return at
    return len(text)
