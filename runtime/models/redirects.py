"""Sends the token mixing in mlx-lm's models through the seam.

Each function here takes the place of one of mlx-lm's while a packed forward is built, and gets the
same arguments for a `[T, 1]` batch. At any other time the original runs.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm

from stepfuse.runtime.models import seam

Function = Callable[..., Any]


def redirect(model: Any) -> None:
    for module in model.modules():
        kind: Any = type(module)
        names = vars(sys.modules[kind.__module__])
        for name in _FUNCTIONS.keys() & names.keys():
            if not hasattr(names[name], "is_redirected"):
                names[name] = _when_packed(_FUNCTIONS[name], names[name])
        module.__class__ = _redirected(kind)


def _when_packed(packed: Function, stock: Function) -> Function:
    @wraps(packed)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (packed if seam.current.get() else stock)(*args, **kwargs)

    vars(call)["is_redirected"] = True
    return call


@cache
def _redirected(kind: type) -> type:
    family = kind.__module__.removeprefix("mlx_lm.models.")
    if not (methods := _METHODS.get(f"{family}.{kind.__name__}")):
        return kind
    members = {name: _when_packed(new, getattr(kind, name)) for name, new in methods.items()}
    return type(kind.__name__, (kind,), members | {"__module__": __name__})


def _layers() -> seam.Layers:
    layers = seam.current.get()
    assert layers
    return layers


def _mixer() -> seam.MixerLayer:
    mixer: seam.MixerLayer = next(_layers().mixers)
    return mixer


def _heads(x: mx.array, count: int) -> mx.array:
    return x.reshape(len(x), count, 1, -1)


def _merged(heads: mx.array) -> mx.array:
    return heads.reshape(len(heads), 1, -1)


# Attention


def _attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Any = None,
) -> Any:
    return keys.attend(queries, scale, mask, sinks)


def _capped_attention(
    queries: mx.array, keys: Any, values: Any, scale: float, softcap: float, mask: Any
) -> Any:
    return keys.attend(queries, scale, mask, softcap=softcap)


def _turned_and_stored(rope: Any, q: mx.array, k: mx.array, v: mx.array, cache: Any) -> Any:
    cache.update_and_fetch(rope(k, offset=cache.offset), v)
    return rope(q, offset=cache.offset)


def _gemma2_attention(self: Any, x: mx.array, mask: Any, cache: Any) -> Any:
    k, v = (_heads(project(x), self.n_kv_heads) for project in (self.k_proj, self.v_proj))
    q = _turned_and_stored(self.rope, _heads(self.q_proj(x), self.n_heads), k, v, cache)
    return self.o_proj(
        _merged(cache.attend(q, self.scale, mask, None, self.attn_logit_softcapping))
    )


def _plamo_attention(self: Any, hidden_states: mx.array, attention_mask: Any, cache: Any) -> Any:
    """Its query heads take the KV heads in turn, where others' take them in runs."""
    x, kv_heads, size = hidden_states, self.k_num_heads, self.qk_dim
    q = self.q_proj(x).reshape(len(x), -1, kv_heads, size).swapaxes(1, 2)
    k, v = (_heads(project(x), kv_heads) for project in (self.k_proj, self.v_proj))
    q = _turned_and_stored(self.rotary_emb, _heads(q, self.q_num_heads), k, v, cache)
    out = cache.attend(q, self.scale, attention_mask).reshape(len(x), kv_heads, -1, size)
    return self.o_proj(_merged(out.swapaxes(1, 2)))


def _plamo2_attention(self: Any, hidden_states: mx.array, mask: Any, cache: Any) -> Any:
    count, kv_heads = self.q_num_heads, self.k_num_heads
    heads = _heads(self.qkv_proj(hidden_states), count + 2 * kv_heads)
    q, k, v = mx.split(heads, [count, count + kv_heads], axis=1)
    q = mx.fast.rms_norm(q, None, 1e-6) * self.q_weight[:, None]
    k = mx.fast.rms_norm(k, None, 1e-6) * self.k_weight[:, None]
    q = _turned_and_stored(self.rope, q, k, v, cache)
    return self.o_proj(_merged(cache.attend(q, self.scale, mask)))


def _afm_shared_attention(self: Any, x: mx.array, keys: Any, values: Any, mask: Any) -> Any:
    q = self.q_norm(self.rope(_heads(self.q_proj(x), self.n_heads), offset=keys.offset))
    return self.out_proj(_merged(keys.attend(q, self.scale, mask)))


def _bigcode_trunk(self: Any, inputs: mx.array, cache: Any) -> Any:
    x = self.wte(inputs) + self.wpe(_layers().positions[:, None])
    for layer, own in zip(self.h, cache, strict=True):
        x = layer(x, None, cache=own)
    return self.ln_f(x)


# Convolutions


def _convolution(self: Any, x: mx.array) -> mx.array:
    """The model has put each token after the zeros of an empty cache."""
    if self.weight.shape[1:] != (x.shape[1], 1):
        raise ValueError("a convolution isn't of each channel alone")
    return _mixer().convolve(x[:, -1], self.weight.squeeze(2), self.get("bias"))[:, None]


def _griffin_convolution(self: Any, x: mx.array, cache: Any) -> tuple[mx.array, None]:
    return _mixer().convolve(x[:, 0], self.weight.squeeze(2), self.bias)[:, None], None


def _baichuan_convolution(self: Any, u: mx.array, weights: mx.array, state: Any) -> mx.array:
    weight = mx.repeat(weights.reshape(u.shape[1], -1), u.shape[3], axis=0)
    return _mixer().convolve(u.flatten(1), weight).reshape(u.shape)


# Recurrences. Each returns None for the state, which the model puts in its stand-in cache.


def _recur(inputs: list[mx.array], delta: bool = False) -> mx.array:
    """`inputs` are q, k, v, decay and beta."""
    types = (*[inputs[2].dtype] * 3, mx.float32, mx.float32)
    return _mixer().recur([x.astype(own) for x, own in zip(inputs, types, strict=True)], delta)


def _gated_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    a: mx.array,
    b: mx.array,
    log_rate: mx.array,
    dt_bias: mx.array,
    state: Any = None,
    mask: Any = None,
    *,
    use_kernel: bool = True,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
) -> tuple[mx.array, None]:
    if lower_bound is None:
        decay = gated_delta.compute_g(log_rate, a, dt_bias)
    else:
        decay = gated_delta.compute_lower_bound_g(log_rate, a, dt_bias, lower_bound)
    beta = 2 * mx.sigmoid(b) if allow_neg_eigval else mx.sigmoid(b)
    return _recur([x.squeeze(1) for x in (q, k, v, decay, beta)], delta=True)[:, None], None


def _mamba2(
    x: mx.array,
    log_rate: mx.array,
    keys: mx.array,
    queries: mx.array,
    skip: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: Any = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: Any = None,
    lengths: Any = None,
) -> tuple[mx.array, None]:
    step = ssm.compute_dt(dt, dt_bias, time_step_limit)
    decay = mx.exp(-mx.exp(log_rate.astype(mx.float32)) * step)
    out = _recur([each.squeeze(1) for each in (queries, keys, x, decay, step)])
    return (out[:, None] + x * skip[:, None]).astype(x.dtype), None


def _selective_scan(self: Any, x: mx.array, rate: mx.array, norms: list[Function]) -> mx.array:
    """Mamba-1, for `[T, channels]`. Each channel is a head with one value."""
    ends = [self.time_step_rank, self.time_step_rank + self.ssm_state_size]
    parts = zip(norms, mx.split(self.x_proj(x), ends, axis=-1), strict=True)
    step, keys, queries = (norm(part) for norm, part in parts)
    step = nn.softplus(self.dt_proj(step))
    decay = mx.exp(step[..., None].astype(mx.float32) * rate)
    out = _recur([queries[:, None], keys[:, None], x[..., None], decay, step])
    return mx.add(out.squeeze(2), self.D * x).astype(x.dtype)


def _mamba(self: Any, x: mx.array, rate: mx.array, state: Any) -> tuple[mx.array, None]:
    def norm(part: mx.array) -> mx.array:
        return mx.fast.rms_norm(part, None, self.args.mixer_rms_eps) if self.use_bcdt_rms else part

    return _selective_scan(self, x, rate, [norm] * 3), None


def _jamba(self: Any, x: mx.array, rate: mx.array, state: Any) -> tuple[mx.array, None]:
    norms = [self.dt_layernorm, self.b_layernorm, self.c_layernorm]
    return _selective_scan(self, x.squeeze(1), rate, norms)[:, None], None


def _linear_attention(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, scale: float, **_: Any
) -> tuple[mx.array, None]:
    decay = mx.broadcast_to(mx.exp(g), q.shape[:2])
    heads = [x.squeeze(2) for x in (q * scale, k, v)]
    return _recur([*heads, decay, mx.ones(decay.shape)])[:, :, None], None


def _griffin_recurrence(self: Any, x: mx.array, cache: Any) -> tuple[mx.array, None]:
    """Each channel is a head whose state is one number."""

    def gate(name: str) -> mx.array:
        blocks = x.reshape(len(x), self.num_heads, -1).swapaxes(0, 1) @ self[f"{name}_weight"]
        return mx.sigmoid(blocks.swapaxes(0, 1) + self[f"{name}_bias"]).flatten(1)

    log_decay = -8 * gate("recurrent_gate") * nn.softplus(self.recurrent_param)
    scale = mx.where(_layers().positions[:, None] == 0, 1, mx.sqrt(1 - mx.exp(2 * log_decay)))
    ones, values = mx.ones((len(x), 1, 1)), x.swapaxes(1, 2)
    out = _recur([ones, ones, values, mx.exp(log_decay), scale * gate("input_gate")])
    return out.swapaxes(1, 2), None


def _kimi_k3_delta(self: Any, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
    """Without a cache, it keeps away from a step that it has compiled for Metal."""
    return type(self).__mro__[1].__call__(self, x)


_FUNCTIONS: dict[str, Function] = {
    "scaled_dot_product_attention": _attention,
    "_softcap_attention": _capped_attention,
    "gated_delta_update": _gated_delta,
    "ssm_update": _mamba2,
    "recurrent_gla": _linear_attention,
}
_METHODS: dict[str, dict[str, Function]] = {
    "mlx.nn.layers.convolution.Conv1d": {"__call__": _convolution},
    "afm7.KVReuseAttention": {"__call__": _afm_shared_attention},
    "baichuan_m1.Attention": {"_custom_convolution": _baichuan_convolution},
    "gemma2.Attention": {"__call__": _gemma2_attention},
    "gpt_bigcode.GPTBigCodeModel": {"__call__": _bigcode_trunk},
    "jamba.JambaMambaMixer": {"ssm_step": _jamba},
    "kimi_k3.KimiK3DeltaAttention": {"__call__": _kimi_k3_delta},
    "mamba.MambaBlock": {"ssm_step": _mamba},
    "plamo.Attention": {"__call__": _plamo_attention},
    "plamo2.Attention": {"__call__": _plamo2_attention},
    "recurrent_gemma.Conv1d": {"__call__": _griffin_convolution},
    "recurrent_gemma.RGLRU": {"__call__": _griffin_recurrence},
}
