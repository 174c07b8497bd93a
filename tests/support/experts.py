"""Checks a backend's experts against float64."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.gemma4_text import GeGLU
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU

from stepfuse.runtime.backends.portable.linear import quantisation
from stepfuse.runtime.models.projections import Projector
from support.engines import wide

EXPERTS, HIDDEN, INNER, CHOSEN = 37, 192, 64, 3


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    SwiGLU: lambda gate, up: gate * sigmoid(gate) * up,
    SwigluOAI: lambda gate, up: (g := gate.clip(max=7)) * sigmoid(1.702 * g) * (up.clip(-7, 7) + 1),
    GeGLU: lambda gate, up: gate * sigmoid(1.5957691 * (gate + 0.044715 * gate**3)) * up,
}
CASES = {
    "plain": (SwiGLU, False, {}),
    "4 bits": (SwiGLU, False, {"bits": 4, "group_size": 64}),
    "gpt-oss": (SwigluOAI, True, {"bits": 4, "group_size": 32, "mode": "mxfp4"}),
    "a model's own activation": (GeGLU, True, {"bits": 8, "group_size": 32}),
}


def check(backend, dtype, kind, activation, bias, form):
    random, switch = np.random.default_rng(0), SwitchGLU(HIDDEN, INNER, EXPERTS, activation(), bias)

    def draw(shape, size=1):
        return mx.array(random.normal(0, size, shape)).astype(dtype)

    switch.update(tree_map(lambda w: draw(w.shape, 3 * w.shape[-1] ** -0.5), switch.parameters()))
    layers = []
    for name in ("gate_proj", "up_proj", "down_proj"):
        layer = switch[name] = switch[name].to_quantized(**form) if form else switch[name]
        weight = layer.weight
        if form:
            weight = mx.dequantize(weight, layer.scales, layer.get("biases"), **quantisation(layer))
        layers.append((wide(weight), wide(layer.bias) if bias else np.zeros((EXPERTS, 1))))
    experts = Projector(dtype, backend).experts(switch)
    assert isinstance(experts, kind)

    def product(x, at, chosen):
        weight, bias = layers[at]
        return (weight[chosen] @ x[..., None])[..., 0] + bias[chosen]

    def assert_near(got, want):
        error = np.linalg.norm(wide(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)
        assert error.max() < (1e-4 if dtype == mx.float32 else 4e-2)

    for tokens, normalised in ((1, True), (13, False), (90, True), (420, False)):
        # No two logits are equal, and many tokens go to the last expert.
        ranks = random.permuted(np.tile(np.arange(EXPERTS), (tokens, 1)), axis=1)
        ranks[::2, -1] = EXPERTS
        x, chosen, odds = draw((tokens, HIDDEN)), np.argsort(-ranks)[:, :CHOSEN], np.exp(ranks / 4)
        halves = (product(wide(x)[:, None], at, chosen) for at in (0, 1))
        want = product(ACTIVATIONS[activation](*halves), 2, chosen)
        assert_near(experts(x, mx.array(chosen, mx.uint32)), want)
        shares = np.take_along_axis(odds, chosen, 1)
        shares /= (shares if normalised else odds).sum(axis=1, keepdims=True)
        got = experts.routed(x, mx.array(ranks / 4).astype(dtype), CHOSEN, normalised)
        assert_near(got, (want * shares[..., None]).sum(axis=1))
    logits = draw((2, EXPERTS)) * mx.array([[mx.nan], [1]], dtype)
    out = wide(experts.routed(draw((2, HIDDEN)), logits, CHOSEN, True))
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()
