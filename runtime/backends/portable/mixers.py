"""Convolutions and recurrences from MLX's own operations, and mlx-lm's kernels on Metal."""

from functools import reduce
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_kernel

from stepfuse.runtime.backends.attention import Inputs, Ints, PoolRows, Selection, select, spread
from stepfuse.runtime.cache.spec import LOG_SIZE, MAX_UNCOMMITTED, ConvSpec, RecurrentSpec
from stepfuse.runtime.cache.tensors import PoolTensors

# The delta rule adds `beta * (v - S @ k)`. With `v` this many times larger and `beta` that much
# smaller, `S @ k` is lost in rounding, so its kernels serve the plain recurrence too.
_OUTWEIGH = 2.0**40


def recurrence(inputs: list[mx.array], state: mx.array, delta: bool) -> tuple[mx.array, mx.array]:
    q, k, v, decay, beta = inputs
    dtype = v.dtype
    if not delta:
        q, k, v = (x.astype(mx.float32) for x in (q, k, v))
        v, beta = v * _OUTWEIGH, beta / _OUTWEIGH
    on_metal = mx.default_device() == mx.gpu and mx.metal.is_available()
    run = gated_delta_kernel if on_metal and k.shape[-1] % 32 == 0 else mx.fast.gated_delta_update
    out, state = run(q, k, v, decay, beta, state)
    return out.astype(dtype), state


class _ConvPlan(NamedTuple):
    spec: ConvSpec
    pool: int
    history: Ints
    """`[rows, taps - 1]`: where in the rings the inputs before each row's first token lie."""
    exists: Ints | None
    """Which of those do, unless all."""
    windows: Ints | None
    """Each token's inputs, among the histories and then the tokens. None if each row has one."""
    kept: Selection
    places: Ints
    """The tokens that go into the rings, and where."""


class _Pass(NamedTuple):
    """Takes each slot of a call through up to `size` tokens."""

    from_log: bool
    tokens: Selection
    size: int
    real: Ints | None
    """Which of them aren't padding, if that matters."""


class _Call(NamedTuple):
    slots: range
    begun: Ints | None
    """Which slots hold a state, unless all do."""
    committed: tuple[_Pass, ...]
    uncommitted: tuple[_Pass, ...]


class _RecurrentPlan(NamedTuple):
    spec: RecurrentSpec
    pool: int
    logged: tuple[Selection, Ints] | None
    """The tokens that go into the logs, and where."""
    calls: tuple[_Call, ...]
    order: Selection
    """Where each token's output lies among those of all passes."""


class PortableMixerBackend:
    tensors: type[PoolTensors] = PoolTensors

    def plan(
        self, rows: PoolRows, progress: np.ndarray, inputs: Inputs
    ) -> _ConvPlan | _RecurrentPlan:
        if isinstance(spec := rows.tensors.spec, ConvSpec):
            return _plan_convolution(spec, rows, inputs)
        assert isinstance(spec, RecurrentSpec)
        return _plan_recurrence(spec, rows, progress, inputs)

    def mixer(self, plan: Any, ints: mx.array, pools: list[list[mx.array]]) -> "PortableMixer":
        return PortableMixer(plan, ints, pools[plan.pool])


def _plan_convolution(spec: ConvSpec, rows: PoolRows, inputs: Inputs) -> _ConvPlan:
    back, rings = spec.taps - 1, rows.tables[:, 0] * spec.ring
    positions = rows.starts[:, None] + np.arange(-back, 0)
    history = inputs.ints(rings[:, None] + positions % spec.ring)
    exists = inputs.ints(positions[..., None] >= 0) if (positions < 0).any() else None
    row, within = spread(rows.sizes)
    windows = None
    if len(row) > len(rings):
        offsets = within[:, None] + np.arange(-back, 1)
        earlier, own = (row[:, None] + 1) * back, positions.size + rows.firsts[row, None]
        windows = inputs.ints(np.where(offsets < 0, earlier, own) + offsets)
    kept = np.flatnonzero(rows.sizes[row] - within <= spec.ring)
    places = inputs.ints((rings[row] + (rows.starts[row] + within) % spec.ring)[kept])
    return _ConvPlan(
        spec, inputs.pool(rows), history, exists, windows, inputs.selection(kept), places
    )


def _plan_recurrence(
    spec: RecurrentSpec, rows: PoolRows, progress: np.ndarray, inputs: Inputs
) -> _RecurrentPlan:
    (logged, log_start, committed), slots = progress.T, rows.tables[:, 0]
    from_log, from_new = np.minimum(logged, committed), np.maximum(committed - logged, 0)
    order, filled = np.zeros(int(rows.sizes.sum()), int), 0

    def passes(own: np.ndarray, span: range, stored: bool) -> tuple[_Pass, ...]:
        nonlocal filled
        found = []
        parts = [(log_start, from_log), (rows.firsts, from_new)]
        if not stored:
            parts = [
                (log_start + from_log, logged - from_log),
                (rows.firsts + from_new, rows.sizes - from_new),
            ]
        for is_log, (firsts, counts) in zip((True, False), parts, strict=True):
            if not (size := int(counts[own].max())):
                continue
            at, steps = slots[own] - span.start, np.arange(size)
            real, tokens = np.zeros((len(span), size), bool), np.zeros((len(span), size), int)
            real[at], tokens[at] = steps < counts[own, None], firsts[own, None] + steps
            if is_log:
                tokens = np.array(span)[:, None] * LOG_SIZE + tokens % LOG_SIZE
            else:
                order[tokens[real]], filled = filled + np.flatnonzero(real), filled + real.size
            matters = (stored or is_log) and not real.all()  # the last pass's state is dropped
            picked = inputs.ints(tokens.ravel()) if is_log else None
            picked_tokens = picked or inputs.selection((tokens * real).ravel())
            found.append(_Pass(is_log, picked_tokens, size, inputs.ints(real) if matters else None))
        return tuple(found)

    is_short, calls = rows.sizes <= MAX_UNCOMMITTED + 1, []
    for own in filter(len, [np.flatnonzero(is_short), *np.flatnonzero(~is_short)[:, None]]):
        span = range(int(slots[own].min()), int(slots[own].max()) + 1)
        if is_short[own[0]] and 2 * len(span) > (count := len(rows.tensors.arrays[0])):
            span = range(count)  # replacing the pool costs less than copying into a part of it
        begun = np.ones((len(span), 1, 1, 1), bool)
        begun[slots[own][rows.starts[own] == logged[own]] - span.start] = False
        mask = None if begun.all() else inputs.ints(begun)
        calls.append(_Call(span, mask, passes(own, span, True), passes(own, span, False)))
    row, within = spread(rows.sizes - from_new)
    log = None
    if len(row):
        places = slots[row] * LOG_SIZE + ((log_start + logged)[row] + within) % LOG_SIZE
        log = inputs.selection((rows.firsts + from_new)[row] + within), inputs.ints(places)
    return _RecurrentPlan(spec, inputs.pool(rows), log, tuple(calls), inputs.selection(order))


class PortableMixer:
    def __init__(self, plan: Any, ints: mx.array, pool: list[mx.array]) -> None:
        self._plan, self._ints, self._pool = plan, ints, pool

    def convolve(
        self, layer: int, x: mx.array, weight: mx.array, bias: mx.array | None, silu: bool
    ) -> mx.array:
        plan: _ConvPlan = self._plan
        ints, shape, channels = self._ints, self._pool[layer].shape, plan.spec.channels
        x, rings = x[:, :channels], self._pool[layer].reshape(-1, channels)
        history = rings[plan.history.of(ints)]
        if plan.exists:
            history = mx.where(plan.exists.of(ints), history, 0)
        rings[plan.places.of(ints)] = select(x, plan.kept, ints)
        self._pool[layer] = rings.reshape(shape)
        if plan.windows:
            windows = mx.concatenate([history.flatten(0, 1), x])[plan.windows.of(ints)]
            inputs = list(mx.split(windows, plan.spec.taps, axis=1))
        else:
            inputs = [*(history[:, at : at + 1] for at in range(plan.spec.taps - 1)), x[:, None]]
        # Written out tap by tap, the sum compiles into one kernel with the activation.
        taps = zip(inputs, mx.split(weight.T, plan.spec.taps), strict=True)
        out = reduce(mx.add, (own.astype(mx.float32) * tap for own, tap in taps))
        out = (out if bias is None else out + bias).astype(x.dtype)
        return (nn.silu(out) if silu else out).squeeze(1)

    def recur(self, layer: int, inputs: list[mx.array]) -> mx.array:
        plan: _RecurrentPlan = self._plan
        spec, ints, first = plan.spec, self._ints, layer * len(plan.spec.layout)
        logs = []
        for at, (x, (shape, _)) in enumerate(zip(inputs[1:], spec.logged, strict=True), first + 1):
            logs.append(self._pool[at].reshape(-1, *shape))
            if plan.logged:
                logs[-1][plan.logged[1].of(ints)] = select(x, plan.logged[0], ints)
                self._pool[at] = logs[-1].reshape(self._pool[at].shape)
        outs = []

        def through(passes: tuple[_Pass, ...], state: mx.array) -> mx.array:
            for each in passes:
                own = [select(x, each.tokens, ints) for x in (logs if each.from_log else inputs)]
                own = [x.reshape(len(state), each.size, *x.shape[1:]) for x in own]
                if each.real:
                    own[-4:] = _without_padding(own[-4:], each.real.of(ints))
                out, state = recurrence([own[0], *own[-4:]], state, spec.delta)
                outs.extend([] if each.from_log else [out.flatten(0, 1)])
            return state

        before, shape = self._pool[first].reshape(-1, *spec.state_shape), self._pool[first].shape
        after = before[:]
        for call in plan.calls:  # the short rows' comes first, as it may span the others' slots
            state = select(before, call.slots, ints)
            if call.begun:
                state = mx.where(call.begun.of(ints), state, 0)
            state = through(call.committed, state)
            through(call.uncommitted, state)
            after[call.slots.start : call.slots.stop] = state
        self._pool[first] = after.reshape(shape)
        return select(mx.concatenate(outs), plan.order, ints)


def _without_padding(inputs: list[mx.array], real: mx.array) -> list[mx.array]:
    """Returns k, v, decay and beta that leave a state as it is, wherever a token is padding."""
    return [
        mx.where(real.reshape(*real.shape, *[1] * (x.ndim - 2)), x, neutral)
        for x, neutral in zip(inputs, (0, 0, 1, 0), strict=True)
    ]
