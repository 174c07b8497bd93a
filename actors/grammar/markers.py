"""The strings with which a model passes from one part of its reply to the next."""

from stepfuse.actors.grammar.masks import Mask, mask_of
from stepfuse.actors.text.vocabulary import Vocabulary


class Marker:
    """Finds a marker in a run of tokens. The state is how many of its bytes have been seen."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self.text = text
        self.tokens = tuple(vocabulary.encode_piece(text))
        self._bytes, self._vocabulary = text.encode(), vocabulary
        last = self._bytes[-1:]
        self._may_overshoot = [t for t, data in enumerate(vocabulary.bytes) if last in data[:-1]]
        self._masks: dict[tuple[int, bool], Mask] = {}
        for seen in range(len(self._bytes)):
            self.mask(seen, may_end=True)

    def after(self, seen: int, token: int) -> int | None:
        """The next state, or None once the marker is whole."""
        text = self._bytes[:seen] + self._vocabulary.spellings[token]
        if text.endswith(self._bytes):
            return None
        start = max(len(text) - len(self._bytes), -1)
        while (start := text.find(self._bytes[0], start + 1)) >= 0:
            if self._bytes.startswith(text[start:]):
                return len(text) - start
        return 0

    def mask(self, seen: int, may_end: bool) -> Mask:
        """Rules out tokens that run past the marker's end, where other rules begin."""
        if (seen, may_end) not in self._masks:
            vocabulary, before = self._vocabulary, self._bytes[:seen]
            banned = {
                t for t in self._may_overshoot if self._bytes in before + vocabulary.bytes[t][:-1]
            }
            banned |= set() if may_end else vocabulary.eos
            self._masks[seen, may_end] = mask_of(banned, vocabulary.size, False) if banned else None
        return self._masks[seen, may_end]
