"""Experts through kernels/experts.c, which groups tokens by expert."""

import mlx.core as mx

from stepfuse.runtime.backends.cpu.calls import Job, Tables, address_of, addresses, call, words
from stepfuse.runtime.backends.cpu.panels import Panels, Rounding
from stepfuse.runtime.backends.portable.experts import Experts, ExpertWeights, activator
from stepfuse.runtime.backends.portable.linear import stacked


class PanelExperts(Experts):
    def __init__(self, weights: ExpertWeights, rounding: Rounding) -> None:
        both, down, name = [weights.gate, weights.up], [weights.down], weights.named_activation
        self._panels = Panels(both, rounding, name), Panels(down, rounding)
        self._biases = [
            stacked(own, "bias", mx.float32) if "bias" in own[0] else None for own in (both, down)
        ]
        self.layers = [
            addresses(panels.address, address_of(bias))
            for panels, bias in zip(self._panels, self._biases, strict=True)
        ]
        """The gated layer and the down projection, as the kernels take them."""
        self.own_activation = None if name else activator(weights.activation)
        """Set if the kernels lack the model's activation."""

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        (gated, down), (inner, width) = self.layers, (each.outputs for each in self._panels)
        if not self.own_activation:
            return grouped(gated + down, x, chosen, width)
        hidden = self.own_activation(grouped(gated, x, chosen, inner)).flatten(0, 1)
        return grouped(down, hidden, chosen.reshape(-1, 1), width).reshape(*chosen.shape, -1)

    def routed(self, x: mx.array, logits: mx.array, count: int, normalised: bool) -> mx.array:
        if self.own_activation:
            return super().routed(x, logits, count, normalised)
        arguments = b"".join(self.layers) + words(count, normalised, True)
        return call(Job.EXPERTS, arguments, x, self._panels[1].outputs, Tables(logits))


def grouped(layers: bytes, x: mx.array, chosen: mx.array, width: int) -> mx.array:
    """Takes `[tokens, inputs]` through one or two layers of each expert in `[tokens, k]`."""
    count, tables = chosen.shape[1], Tables(chosen.astype(mx.int32))
    arguments = layers.ljust(32, b"\0") + words(count, False, False)
    return call(Job.EXPERTS, arguments, x, count * width, tables).reshape(len(x), count, width)
