"""Counts a runtime's requests, tokens and latencies, for `/metrics` and the playground."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from prometheus_client import Histogram

from stepfuse.runtime.engine.messages import Share

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"stepfuse_{name}", meaning, buckets=buckets, registry=None)


class Metrics:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        """The usage of ended requests."""
        self.by_model: defaultdict[str, Counter[str]] = defaultdict(Counter)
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
        self.recent: deque[tuple[int, list[Share], str]] = deque(maxlen=256)
        """The last forwards of all models, each with its number and its model."""

    def request_ended(self, model: str, usage: Mapping[str, int]) -> None:
        for totals in (self.totals, self.by_model[model]):
            totals.update(usage, requests=1)

    def forward(self, shares: list[Share], model: str) -> None:
        self.rows.observe(len(shares))
        self.tokens.observe(sum(share.known + share.uncommitted for share in shares))
        self.recent.append((self.recent[-1][0] + 1 if self.recent else 1, shares, model))
