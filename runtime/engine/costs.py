"""Learns what forwards cost, and sizes the chunks of prompts by that."""

from collections import deque


class CostModel:
    """A least-squares line through recent forwards. While they are all of one size, they can't
    show a slope, and it leans on the device's usual one."""

    _FADE, _DOUBT, _FEW = 0.97, 0.25, 4

    def __init__(self, usual_slope: float) -> None:
        """`usual_slope` is a token's time as a share of the fixed time."""
        self._usual = usual_slope
        self.clear()

    def clear(self) -> None:
        self._sums = [0.0] * 5  # of 1, tokens, seconds, tokens squared, and tokens times seconds

    def observe(self, tokens: int, seconds: float) -> None:
        if line := self.line():
            expected = line[0] + line[1] * tokens
            seconds = min(seconds, 2 * expected)  # it may have been compiling
            if self._sums[0] < self._FEW and seconds < expected / 2:  # or the first ones were
                self.clear()
        terms = (1, tokens, seconds, tokens * tokens, tokens * seconds)
        self._sums = [self._FADE * old + new for old, new in zip(self._sums, terms, strict=True)]

    def line(self) -> tuple[float, float] | None:
        if not self._sums[0]:
            return None
        tokens, seconds, squares, products = (total / self._sums[0] for total in self._sums[1:])
        usual = seconds * self._usual / (1 + self._usual * tokens)
        doubt = self._DOUBT * tokens * tokens
        slope = (products - tokens * seconds + doubt * usual) / (squares - tokens * tokens + doubt)
        slope = min(max(slope, usual / 8), seconds / tokens)
        return seconds - slope * tokens, slope


class ChunkSizer:
    """Chooses how many prompt tokens a forward takes, so that nothing waits long behind it."""

    _STEP = 32
    # The seconds that a chunk may take, and the multiple of a forward's fixed time that it may
    # take in any case. Alone, it delays only a request that has yet to come.
    _BESIDE_DECODE, _ALONE = (0.25, 3), (1.0, 10)

    def __init__(self, most: int, decode: CostModel) -> None:
        self.most, self._decode = most, decode
        self.beside_models = False
        """Other models take turns with this one, and their rows wait for its chunks too."""
        self.most_logits = max(most // 2, 1)
        """For scored tokens, and for proposals. Each has logits as wide as the vocabulary."""
        self.most_in_steps = max(most, 1024)
        """For proposals, jumps and masked spans, none of which can be cut into chunks."""
        self._token_seconds: deque[float] = deque(maxlen=2)

    def clear(self) -> None:
        self._token_seconds.clear()

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= self._STEP:
            self._token_seconds.append(seconds / tokens)

    def is_quick(self, tokens: int, seconds: float) -> bool:
        """Whether this many tokens are known to take no longer than that."""
        return bool(self._token_seconds) and tokens * min(self._token_seconds) <= seconds

    def size(self, most: int, beside_decode: bool) -> int:
        """One slow chunk changes nothing, since it may have been compiling."""
        fixed, slope = self._decode.line() or (0, 0)
        known, beside_decode = list(self._token_seconds), beside_decode or self.beside_models
        if len(known) < 2:
            if not (beside_decode and slope):
                return min(self._STEP, most) if self.beside_models else most
            known.append(slope)  # until chunks have been timed, decode steps give a guess
        seconds, multiple = self._BESIDE_DECODE if beside_decode else self._ALONE
        tokens = max(seconds, multiple * fixed) / max(min(known), 1e-9)
        return min(max(int(tokens) // self._STEP, 1) * self._STEP, most)
