"""A GPU's memory floor: how long a decode step would take if it only read its weights and KV.

It is a peer's process, `python -m stepfuse.api.bench.floor FOLDER [DRAFTER METHOD DRAFTS]`. It
measures how fast the GPU's memory is, and then answers each load with timings that are calculated
from that. With a drafter, a step is a round of drafts with its verification, and gives one token.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.utils import load_model

from stepfuse.config.presets import Drafting
from stepfuse.config.settings import DraftMethod
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.models.heads.methods import method_for
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.stock import text_model
from stepfuse.runtime.models.stored import StoredModel
from stepfuse.runtime.models.survey import survey

_TIMED_BYTES, _PASSES = 2**29, 20


class StepBytes:
    """What a network's forward must read, as its weights are stored and with plain KV."""

    def __init__(self, network: Any, config: dict[str, Any], layers: list[PooledSpec]) -> None:
        modules = dict(network.named_modules())
        switches = [each for each in modules.values() if isinstance(each, SwitchGLU)]
        self._in_experts = sum(map(_size, switches))
        self._in_others = _size(network) - self._in_experts
        if any(name.endswith("lm_head") for name in modules):  # or the embedding is the head too
            self._in_others -= sum(_size(m) for m in modules.values() if hasattr(m, "as_linear"))
        experts = len(switches[0].up_proj.weight) if switches else 1
        self._unchosen = (
            1 - config.get("text_config", config).get("num_experts_per_tok", 1) / experts
        )
        self._layers = layers

    def __call__(self, contexts: list[int], tokens: int = 1) -> float:
        """Each row brings `tokens`, which choose their experts evenly. A recurrent state is written
        too."""
        chosen = 1 - self._unchosen ** (len(contexts) * tokens)
        total = self._in_others + self._in_experts * chosen
        for spec in self._layers:
            if isinstance(spec, AttentionSpec):
                keys = sum(min(context, spec.window or context) for context in contexts)
                total += keys * spec.kv_heads * sum(n * dtype.size for n, dtype in spec.layout)
            else:
                total += 2 * spec.saved_bytes * len(contexts)
        return float(total)


Bytes = Callable[[list[int]], float]
"""Takes the rows' lengths."""


def step_bytes(folder: Path) -> StepBytes:
    model, config = load_model(folder, lazy=True)
    return StepBytes(model, config, survey(model).layers)


def round_bytes(folder: Path, drafter: Path, asked: DraftMethod, drafts: int) -> Bytes:
    """With 0 `drafts`, a round has the drafter's usual number."""
    if (method := method_for(drafter, asked)) == "model":
        verify, draft, drafts = (
            step_bytes(folder),
            step_bytes(drafter),
            drafts or Drafting().num_draft_tokens,
        )
        return lambda contexts: verify(contexts, 1 + drafts) + drafts * draft(contexts)
    model = StoredModel(folder, "auto", current_backend())
    head, layers = StoredHead(drafter, method, model), survey(model.module).layers
    block, text = head.spec.block, text_model(model.module)
    drafts = drafts or (block.size - 1 if block else Drafting().num_draft_tokens)
    forwards = 1 if block else drafts
    # What mixes the model's layers runs once, and the model's output head may be the head's too.
    once = _size(head.module.pop("fc")) if head.spec.layers else 0
    has_own = "lm_head" in head.module or head.spec.shares_kv
    shared = 0 if has_own else _size(text.get("lm_head", text.model.embed_tokens))
    verify = StepBytes(model.module, model.config, layers)
    draft = StepBytes(head.module, model.config, head.module.attended(layers, head.dtype))
    return lambda rows: verify(rows, 1 + drafts) + once + forwards * (draft(rows) + shared)


def timings(
    bytes_for: Bytes, bandwidth: float, clients: int, jobs: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The jobs run `clients` at a time, and their prompts take no time."""
    now, found = 0.0, []
    for first in range(0, len(jobs), clients):
        contexts = [len(job["prompt"].split()) for job in jobs[first : first + clients]]
        sent, pieces = now, []
        for step in range(jobs[first]["max_tokens"]):
            now += bytes_for([context + step for context in contexts]) / bandwidth
            pieces.append(now)
        found += [{"sent": sent, "pieces": pieces, "ended": now, "tokens": len(pieces)}] * len(
            contexts
        )
    return found


def _size(module: Any) -> int:
    arrays: Any = tree_flatten(module.parameters())
    return sum(int(array.nbytes) for _, array in arrays)


def _bandwidth() -> float:
    """Returns the bytes that are moved in a second by copying or by reading, whichever is more."""
    x = mx.random.uniform(shape=(_TIMED_BYTES // 4,))
    copying = _least_seconds(x, lambda last: last + 1)
    reading = _least_seconds(x, lambda _: x.sum())
    return max(2 * _TIMED_BYTES / copying, _TIMED_BYTES / reading)


def _least_seconds(last: mx.array, operation: Callable[[mx.array], mx.array]) -> float:
    """Each pass is given the result of the one before it."""
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(_PASSES):
            mx.async_eval(last := operation(last))
        mx.synchronize()
        seconds.append((time.perf_counter() - began) / _PASSES)
    return min(seconds)


if __name__ == "__main__":
    if mx.default_device() == mx.cpu:
        sys.exit("--target floor needs a GPU: MLX's copies use only one of a CPU's cores")
    target, *others = sys.argv[1:]
    model_bytes: Bytes
    if others:
        drafting = Path(others[0]), cast(DraftMethod, others[1]), int(others[2])
        model_bytes = round_bytes(Path(target), *drafting)
    else:
        model_bytes = step_bytes(Path(target))
    print(flush=True)
    for line in sys.stdin:
        count, fields, _ = json.loads(line)
        bandwidth = _bandwidth()
        mx.clear_cache()  # the other targets need the memory
        print(json.dumps(timings(model_bytes, bandwidth, count, fields)), flush=True)
