"""Learns what a forward costs, as a fixed time and a time for each token."""


class CostModel:
    """A least-squares line through recent forwards. While they are all of one size, they can't
    show a slope, and it leans on the device's usual one."""

    _FADE, _DOUBT = 0.97, 0.25

    def __init__(self, usual_slope: float) -> None:
        """`usual_slope` is a token's time as a share of the fixed time."""
        self._usual = usual_slope
        self.clear()

    def clear(self) -> None:
        self._sums = [0.0] * 5  # of 1, tokens, seconds, tokens squared, and tokens times seconds

    def observe(self, tokens: int, seconds: float) -> None:
        if line := self.line():
            seconds = min(seconds, 2 * (line[0] + line[1] * tokens))  # it may have been compiling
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
