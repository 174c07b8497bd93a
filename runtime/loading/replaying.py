"""Has a model's steps replayed as graphs where they can be, and otherwise says why not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

from stepfuse.config.presets import Composition
from stepfuse.runtime.backends.replay import Graphs, GraphSampler
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.spec import AttentionSpec, CacheSpec, OwnSpec, PooledSpec
from stepfuse.runtime.cache.tensors import PoolTensors
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.loading import probe
from stepfuse.runtime.loading.placement import Loaded
from stepfuse.runtime.models.fused import FusedNetwork
from stepfuse.runtime.models.heads.base import HeadNetwork
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.replayed import ForwardKind, ReplayedForward
from stepfuse.runtime.sampling.sampler import Sampler

# RoPE's tables take up to a kilobyte a position. A step past these is long enough to do without.
_MOST_POSITIONS = 2**18
_PROBE_LIMITS = 128, 128


class Replay(NamedTuple):
    forward: ReplayedForward
    sampler: Sampler


class Unreplayable(Exception):
    pass


def replay(
    model: Model,
    loaded: Loaded,
    composition: Composition,
    sizes: tuple[int, int],
    stack: ExitStack,
    target: Replay | None = None,
) -> Replay:
    """`sizes` are the target's vocabulary and context. Closing `stack` frees the graphs.

    A draft model joins the graphs of its `target`, so that its tokens can stay on the device.
    """
    if not isinstance(loaded.network, FusedNetwork):
        raise Unreplayable("its layers aren't of the usual kind")
    (vocabulary, context), backend = sizes, loaded.backend
    plain = loaded.plain  # the probe's rows would cross quantized_kv_start
    assert plain
    with ExitStack() as own:
        with _capturing():
            graphs = target.forward.graphs if target else backend.graphs()
            if not target:
                own.callback(graphs.close)
            sampler = backend.replayed_sampler(graphs, model.dtype, (model.vocabulary, vocabulary))

            def new_runner(budget: Budget, size: int) -> ModelRunner:
                runner = plain.runner(budget, size)
                runner.replayed = _forward(graphs, plain, composition, _PROBE_LIMITS)
                return runner

            fault = probe.replay_fault(model, new_runner, backend, (graphs, sampler), vocabulary)
            forward = _forward(graphs, loaded, composition, _limits(loaded, composition, context))
            if loaded.head:
                forward.try_capturing()
        graphs.forget()
        if fault:
            raise Unreplayable(fault)
        stack.push(own.pop_all())
    return Replay(forward, sampler)


def replay_head(
    head: Loaded, composition: Composition, context: int, target: Replay | None
) -> Replay:
    """A head shares its target's graphs and sampler. No token depends on it, so it isn't probed."""
    if not target:
        raise Unreplayable("its model's aren't")
    if not cast(HeadNetwork, head.network).stack:
        raise Unreplayable("its layers aren't of the usual kind")
    graphs = target.forward.graphs
    with _capturing():
        chains = head.spec and not head.spec.block
        sampler = cast(GraphSampler, target.sampler) if chains else None
        forward = _forward(graphs, head, composition, _limits(head, composition, context), sampler)
        forward.try_capturing()
    graphs.forget()
    return Replay(forward, target.sampler)


@contextmanager
def _capturing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"capturing it raises {type(error).__name__}: {_first_line(error)}"
        raise Unreplayable(reason) from None


def _limits(loaded: Loaded, composition: Composition, context: int) -> tuple[int, int]:
    most = max(loaded.backend.device.chunk, composition.mixed_token_budget) + composition.max_rows
    return most, min(context, _MOST_POSITIONS)


def _kinds(loaded: Loaded) -> list[ForwardKind]:
    if not (spec := loaded.spec):
        return [ForwardKind(writes=loaded.head is not None)]
    drafts = ForwardKind(reads=True, writes=True)
    if block := spec.block:
        drafts = ForwardKind(reach=not block.causal, causal_windows=block.causal_windows)
    return [drafts, ForwardKind(reads=True, fills=True)]


def _forward(
    graphs: Graphs,
    loaded: Loaded,
    composition: Composition,
    limits: tuple[int, int],
    sampler: GraphSampler | None = None,
) -> ReplayedForward:
    def formats(spec: CacheSpec) -> list[PoolTensors]:
        assert not isinstance(spec, OwnSpec)
        specs: list[PooledSpec] = [spec]
        if isinstance(spec, AttentionSpec) and composition.kv.quantized_kv_start:
            specs = list(dict.fromkeys([spec._replace(codec=PLAIN), spec]))
        return [loaded.backend.attention().tensors(own, 1, True) for own in specs]

    network, pools = cast(HeadNetwork, loaded.network), list(map(formats, loaded.forward.groups))
    parts = loaded.forward, network, loaded.loras, pools
    return ReplayedForward(graphs, *parts, limits, _kinds(loaded), sampler)


def _first_line(error: Exception) -> str:
    """An operation of MLX's that is given a traced tensor lists all that it would take."""
    return str(error).partition("\n")[0].partition(" The following")[0]
