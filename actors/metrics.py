"""Counts a runtime's requests, tokens and latencies, for `/metrics` and the playground."""

from collections import Counter, deque

from prometheus_client import Histogram

from stepfuse.runtime.engine.messages import Share

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"stepfuse_{name}", meaning, buckets=buckets, registry=None)


class Metrics:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        """The usage of ended requests."""
        self.proposed: Counter[str] = Counter()
        self.accepted: Counter[str] = Counter()
        """Tokens, by their proposer's name."""
        self.first_token = _histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _SECONDS
        )
        self.inter_token = _histogram(
            "inter_token_latency_seconds", "From a choice's last tokens to its next.", _SECONDS
        )
        self.rows = _histogram(
            "rows_per_forward", "Rows in a forward.", tuple(2**power for power in range(11))
        )
        self.tokens = _histogram(
            "tokens_per_forward", "Tokens in a forward.", tuple(2**power for power in range(14))
        )
        self.recent: deque[tuple[int, list[Share]]] = deque(maxlen=256)
        """The last forwards of the model, numbered."""

    def forward(self, shares: list[Share]) -> None:
        self.rows.observe(len(shares))
        self.tokens.observe(sum(share.known + share.uncommitted for share in shares))
        self.recent.append((self.recent[-1][0] + 1 if self.recent else 1, shares))
