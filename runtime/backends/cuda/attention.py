"""The attention backend whose kernels write and read pages in place, whatever the rows' lengths."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import KV, HeadWeights, Inputs, Ints, PoolRows, Rotary
from stepfuse.runtime.backends.cuda import attention_plan
from stepfuse.runtime.backends.cuda.attention_plan import Division
from stepfuse.runtime.backends.cuda.kernels import launch
from stepfuse.runtime.backends.cuda.segments import DeviceSegments
from stepfuse.runtime.cache.codecs import Affine
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import PoolTensors


def obstacle(spec: AttentionSpec) -> str | None:
    """Why the kernels can't serve a layer, if they can't."""
    for size in (spec.key_dim, spec.value_dim):
        if size % 8 or not 64 <= size <= 1024:
            return f"the model's head size is {size}, and not a multiple of 8 from 64 to 1,024"
    if isinstance(side := spec.codec.values, Affine) and side.bits not in (4, 8):
        return f"it reads 4 and 8 bits, and kv_config.json asks for {side.bits}"
    return None


class AttentionMetadata(NamedTuple):
    """For the rows whose KV has one format. The forward's other tokens aren't in its plan."""

    spec: AttentionSpec
    divisions: tuple[Division, ...]
    place: int
    """The integer here says where the plan begins."""
    reach: Ints | None


class DirectAttentionBackend:
    in_place = pads = True
    tensors: type[PoolTensors] = DeviceSegments

    def plan(
        self, pools: list[PoolRows], reach: np.ndarray | None, inputs: Inputs
    ) -> tuple[AttentionMetadata, ...]:
        size = inputs.padded_size or sum(int(rows.sizes.sum()) for rows in pools)
        last_seen = None if reach is None else inputs.positions(reach)
        by_spec: dict[AttentionSpec, list[PoolRows]] = {}
        for rows in pools:
            by_spec.setdefault(cast(AttentionSpec, rows.tensors.spec), []).append(rows)
        plans = []
        for spec, own in by_spec.items():
            divisions = attention_plan.divisions(spec, size, inputs.short_rows)
            plan = attention_plan.plan(spec, own, size, divisions)
            place = inputs.ragged(plan, attention_plan.start_places(plan, size))
            plans.append(AttentionMetadata(spec, divisions, place, last_seen))
        return tuple(plans)

    def attention(
        self,
        plans: tuple[AttentionMetadata, ...],
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
    ) -> "DirectAttention":
        return DirectAttention([_Pages(plan, ints, positions) for plan in plans])


class DirectAttention:
    def __init__(self, formats: list["_Pages"]) -> None:
        self._formats = formats

    def __call__(
        self, layer: int, q: mx.array, kv: KV | None, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        def store(pages: _Pages) -> mx.array:
            return pages.store(layer, [q, *kv], None, None) if kv else q

        return self._attend(layer, store, scale, sinks, None)

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights, scale: float
    ) -> mx.array:
        def store(pages: _Pages) -> mx.array:
            return pages.store(layer, [qkv] * 3, rotary, heads)

        return self._attend(layer, store, scale, heads.sinks, qkv if heads.gated else None)

    def store(self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights) -> mx.array:
        (pages,) = self._formats  # only draft heads call it, and their KV is plain
        return pages.store(layer, [qkv] * 3, rotary, heads)

    def _attend(
        self,
        layer: int,
        store: Callable[["_Pages"], mx.array],
        scale: float,
        sinks: mx.array | None,
        gates: mx.array | None,
    ) -> mx.array:
        out = None
        for pages in self._formats:
            q = store(pages)
            out = pages.merge(q, pages.attend(layer, q, scale, sinks), gates, out)
        assert out is not None
        return out


class _Pages:
    def __init__(self, plan: AttentionMetadata, ints: mx.array, positions: mx.array) -> None:
        self._plan, self._ints, spec = plan, ints, plan.spec
        self._reach = plan.reach.of(ints) if plan.reach else positions
        side = spec.codec.keys
        bits, group = (side.bits, side.group) if isinstance(side, Affine) else (0, 32)
        self._sizes: dict[str, Any] = {"T": spec.dtype, "H": spec.heads, "KV": spec.kv_heads}
        self._sizes |= {"DK": spec.key_dim, "DV": spec.value_dim}
        self._format: dict[str, Any] = {"LATENT": spec.latent, "BITS": bits, "GROUP": group}

    def store(
        self, layer: int, qkv: list[mx.array], rotary: Rotary | None, heads: HeadWeights | None
    ) -> mx.array:
        """Writes the keys and values, and returns the queries. With `heads`, `qkv` is one array."""
        spec, first, norm = self._plan.spec, qkv[0], heads.norm if heads else None
        weights = [rotary.tables if rotary else first, first if norm is None else norm]
        return launch(
            "store",
            [*(x.astype(spec.dtype) for x in qkv), *weights, self._ints],
            [((len(first), spec.heads, spec.key_dim), spec.dtype)],
            blocks=(len(first), -(-(spec.heads + 2 * spec.kv_heads) // 4)),
            threads=128,
            scalars=(self._plan.place, layer),
            **self._sizes,
            **self._format,
            JOINED=heads is not None,
            GATED=bool(heads and heads.gated),
            TURNED=rotary.tables.shape[1] if rotary else 0,
            NORM=norm is not None,
            EPS=float(rotary.eps if rotary else 0),
        )[0]

    def attend(
        self, layer: int, q: mx.array, scale: float, sinks: mx.array | None
    ) -> list[mx.array]:
        """Returns the parts and their weights: the short rows', and then the long rows'."""
        spec, (short, *others) = self._plan.spec, self._plan.divisions
        group = spec.heads // spec.kv_heads

        def run(name: str, kind: Division, blocks: int, warps: int, **more: Any) -> list[mx.array]:
            shape = kind.most_parts(len(q), group), spec.heads
            return launch(
                name,
                [q, q if sinks is None else sinks, self._ints, self._reach],
                [((*shape, spec.value_dim), spec.dtype), (shape, mx.float32)],
                blocks=(blocks, spec.kv_heads),
                threads=32 * warps,
                scalars=(self._plan.place, layer),
                **self._sizes,
                **self._format,
                PIECE=kind.piece,
                WINDOW=spec.window or 0,
                SINKS=sinks is not None,
                SCALE=float(scale),
                SOFTCAP=float(spec.softcap or 0),
                **more,
            )

        # Where a plan has more items than a grid, the kernel takes several turns.
        of_long = []
        for kind in others:
            blocks = (len(q) * group * 5 // (4 * kind.tile) + kind.items) * kind.pieces
            warps, size = kind.tile // 16, 256 * (spec.key_dim + kind.piece) + 1024
            of_long = run("attend_long", kind, blocks, warps, shared_bytes=size, WARPS=warps)
        items = short.items + min(len(q) * -(-group // short.tile), short.items)
        of_short = run("attend", short, -(-items * short.pieces // 4), 4)
        return of_short + (of_long or of_short)

    def merge(
        self, q: mx.array, parts: list[mx.array], gates: mx.array | None, others: mx.array | None
    ) -> mx.array:
        """`others` has the results of the tokens in earlier plans."""
        spec = self._plan.spec
        return launch(
            "merge",
            [*parts, *(parts[0] if x is None else x for x in (gates, others)), self._ints],
            [((len(q), spec.heads, spec.value_dim), spec.dtype)],
            blocks=(len(q), -(-spec.heads // 4)),
            threads=128,
            scalars=(self._plan.place,),
            **self._sizes,
            GATED=gates is not None,
            AT_ONCE=16 if len(q) <= 16 else 2,  # many rows have few splits each
            OTHERS=others is not None,
        )[0]
