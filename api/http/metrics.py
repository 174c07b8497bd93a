"""The runtime's counts, in Prometheus's format."""

import asyncio
from collections import Counter
from collections.abc import Iterator

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stepfuse.actors.supervisor import Runtime

_LOAD_COUNTERS = {
    "forwards": "Forwards of the model.",
    "draft_forwards": "Forwards of the draft model or head.",
    "compiled_forwards": "Forwards that ran under mx.compile.",
    "encoded_pictures": "Images, or tiles of them, that went through the vision encoder.",
    "forward_rows": "Rows, summed over forwards.",
    "forward_tokens": "Tokens, summed over forwards.",
    "preemptions": "Rows that lost their KV to make room.",
}
_LOAD_GAUGES = {
    "rows": "Choices that are running, queued or paused.",
    "queued_rows": "Choices that had a step waiting, and no place in the last forward.",
    "kv_bytes": "KV memory held by rows and the prefix cache.",
    "cached_prefixes": "Entries in the prefix cache.",
}
_REQUEST_COUNTERS = {
    "requests": "Admitted requests that have ended.",
    "prompt_tokens": "Prompt tokens of ended requests.",
    "cached_tokens": "Prompt tokens of ended requests that came from a prefix hit.",
    "completion_tokens": "Generated tokens of ended requests.",
    "forced_tokens": "Generated tokens of ended requests that needed no forward of their own.",
    "proposed_tokens": "Tokens of ended requests that were proposed and verified.",
    "accepted_tokens": "Proposed tokens of ended requests that were kept.",
}
_MODEL_GAUGES = {
    "loaded": "1 while the model is loaded.",
    "weight_bytes": "Memory that its weights take now.",
} | {name: _LOAD_GAUGES[name] for name in ("rows", "kv_bytes")}
_MODEL_COUNTERS = {"loads": "Times that it was loaded.", "forwards": _LOAD_COUNTERS["forwards"]} | {
    name: _REQUEST_COUNTERS[name] for name in ("requests", "prompt_tokens", "completion_tokens")
}
_BY_MODEL = (GaugeMetricFamily, _MODEL_GAUGES), (CounterMetricFamily, _MODEL_COUNTERS)
_SOURCES = ("draft", "echo", "prediction", "grammar", "custom")


class RuntimeCollector(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        load, metrics = self._runtime.batch.stats, self._runtime.batch.metrics
        for name, meaning in _LOAD_COUNTERS.items():
            yield CounterMetricFamily(f"stepfuse_{name}", meaning, getattr(load, name))
        for name, meaning in _LOAD_GAUGES.items():
            yield GaugeMetricFamily(f"stepfuse_{name}", meaning, getattr(load, name))
        for name, meaning in _REQUEST_COUNTERS.items():
            yield CounterMetricFamily(f"stepfuse_{name}", meaning, metrics.totals[name])
        for name, counts in (("proposed", metrics.proposed), ("accepted", metrics.accepted)):
            meaning = f"Tokens that each source has {'had ' * (name == 'accepted')}{name}."
            family = CounterMetricFamily(
                f"stepfuse_source_{name}_tokens", meaning, labels=["source"]
            )
            for source in _SOURCES:
                family.add_metric([source], counts[source])
            yield family
        for histogram in (metrics.first_token, metrics.inter_token, metrics.rows, metrics.tokens):
            yield from histogram.collect()
        budget = max(each.capabilities.get("kv_budget", 0) for each in self._runtime.registry.all)
        yield GaugeMetricFamily("stepfuse_kv_budget_bytes", "The most that KV may take.", budget)
        yield from self._by_model()
        yield GaugeMetricFamily(
            "stepfuse_tasks", "Tasks on the event loop.", len(asyncio.all_tasks())
        )

    def _by_model(self) -> Iterator[Metric]:
        batch, values = self._runtime.batch, {}
        for model in self._runtime.registry.all:
            stats = msgspec.structs.asdict(batch.stats_of(model.name))
            own = {"loaded": model.loaded is not None, "loads": model.loads}
            own["weight_bytes"] = model.weight_bytes
            values[model.name] = Counter(stats | own) + batch.metrics.by_model[model.name]
        for kind, meanings in _BY_MODEL:
            for name, meaning in meanings.items():
                family = kind(f"stepfuse_model_{name}", meaning, labels=["model"])
                for label, counts in values.items():
                    family.add_metric([label], counts[name])
                yield family
