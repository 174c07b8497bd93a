"""How keys and values are stored. Every codec works on each token's heads alone.

A codec turns `[..., dim]` into one or more parts, and is hashable so that it can key a plan.
"""

import math
from dataclasses import dataclass
from functools import cache
from hashlib import shake_128
from statistics import NormalDist

import mlx.core as mx
import numpy as np

Parts = list[mx.array]
Layout = list[tuple[int, mx.Dtype]]
"""Each part's last dimension and type."""


@dataclass(frozen=True)
class Plain:
    def layout(self, dim: int, dtype: mx.Dtype) -> Layout:
        return [(dim, dtype)]

    def encode(self, x: mx.array) -> Parts:
        return [x]

    def decode(self, parts: Parts) -> mx.array:
        """In the codec's own basis: see `restore`."""
        return parts[0]

    def restore(self, mixed: mx.array) -> mx.array:
        """Takes a weighted sum of decoded vectors back to the model's basis."""
        return mixed


@dataclass(frozen=True)
class Affine(Plain):
    """MLX's format: codes, and a scale and a bias for each group."""

    bits: int
    group: int

    def layout(self, dim: int, dtype: mx.Dtype) -> Layout:
        return [(dim * self.bits // 32, mx.uint32), *[(dim // self.group, dtype)] * 2]

    def encode(self, x: mx.array) -> Parts:
        return list(mx.quantize(x, self.group, self.bits))

    def decode(self, parts: Parts) -> mx.array:
        return mx.dequantize(parts[0], parts[1], parts[2], self.group, self.bits)

    def times(self, x: mx.array, parts: Parts, transpose: bool) -> mx.array:
        codes, scales, biases = parts
        return mx.quantized_matmul(x, codes, scales, biases, transpose, self.group, self.bits)


@dataclass(frozen=True)
class Turbo(Plain):
    """TurboQuant: a fixed rotation makes coordinates Gaussian, and they get Lloyd-Max codes."""

    bits: int
    group: int = 32

    def layout(self, dim: int, dtype: mx.Dtype) -> Layout:
        return [(dim * self.bits // 32, mx.uint32), (dim // self.group, dtype)]

    def encode(self, x: mx.array) -> Parts:
        turned = x.astype(mx.float32) @ mx.array(_rotation(x.shape[-1]))
        groups = turned.reshape(*x.shape[:-1], -1, self.group)
        scales = mx.sqrt(mx.mean(groups * groups, axis=-1)).astype(x.dtype)
        unit = groups / mx.maximum(scales.astype(mx.float32), 1e-30)[..., None]
        levels = turbo_levels(self.bits)
        borders = mx.array(np.r_[-np.inf, (levels[1:] + levels[:-1]) / 2].astype(np.float32))
        codes = mx.zeros(unit.shape, mx.int32)
        for bit in reversed(range(self.bits)):
            codes = mx.where(unit >= borders[codes + (1 << bit)], codes + (1 << bit), codes)
        # Eight codes fill `bits` bytes, lowest first, as MLX packs affine codes.
        shifts = mx.arange(8, dtype=mx.uint64) * self.bits
        eights = (codes.reshape(-1, 8).astype(mx.uint64) << shifts).sum(axis=1, keepdims=True)
        octets = eights.view(mx.uint8)[:, : self.bits].reshape(*x.shape[:-1], -1)
        return [octets.view(mx.uint32), scales]

    def decode(self, parts: Parts) -> mx.array:
        words, scales = parts
        ones = mx.ones_like(scales)
        codes = mx.dequantize(words, ones, ones * 0, self.group, self.bits).astype(mx.uint32)
        unit = mx.array(turbo_levels(self.bits)).astype(scales.dtype)[codes]
        return (unit.reshape(*scales.shape, self.group) * scales[..., None]).reshape(codes.shape)

    def restore(self, mixed: mx.array) -> mx.array:
        back = mx.array(_rotation(mixed.shape[-1]).T)
        return (mixed.astype(mx.float32) @ back).astype(mixed.dtype)


@dataclass(frozen=True)
class Codec:
    keys: Plain = Plain()
    values: Plain = Plain()
    tiled: bool = False
    """Attention reads it a tile at a time, so that no whole row of it is ever decoded."""

    @property
    def name(self) -> str:
        sides = (self.keys, self.values)
        return " ".join(
            f"{s.bits}/{s.group}" if isinstance(s, Affine | Turbo) else "-" for s in sides
        )


PLAIN = Codec()


@cache
def turbo_signs(dim: int) -> np.ndarray:
    odd = np.frombuffer(shake_128(b"stepfuse").digest(dim), np.uint8) & 1
    return np.where(odd, -1, 1).astype(np.float32)


@cache
def _rotation(dim: int) -> np.ndarray:
    """Signs, and then a Hadamard transform. Stored KV depends on these, so they can't change."""
    hadamard: np.ndarray = np.ones((1, 1))
    while len(hadamard) < dim:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    rotation: np.ndarray = turbo_signs(dim)[:, None] * hadamard / math.sqrt(dim)
    return rotation.astype(np.float32)


@cache
def turbo_levels(bits: int) -> np.ndarray:
    """Lloyd's iteration for a unit Gaussian, from the spacing that is best for many levels."""
    normal, count = NormalDist(), 1 << bits
    levels = np.array([math.sqrt(3) * normal.inv_cdf((at + 0.5) / count) for at in range(count)])
    for _ in range(100):
        borders = np.r_[-40, (levels[1:] + levels[:-1]) / 2, 40]
        levels = -np.diff([*map(normal.pdf, borders)]) / np.diff([*map(normal.cdf, borders)])
    return levels.astype(np.float32)
