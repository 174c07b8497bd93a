"""ModernBERT, with or without its masked language head, under transformers' names."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import msgspec

from stepfuse.runtime.models.encoder import EncoderLayerParts, EncoderParts
from stepfuse.runtime.models.seam import Band, Handle


class Arguments(msgspec.Struct, kw_only=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int = 8192
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    layer_types: list[str] | None = None
    global_rope_theta: float = 160000.0
    local_rope_theta: float | None = 10000.0
    rope_parameters: dict[str, dict[str, Any]] = {}
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    hidden_activation: str = "gelu"
    classifier_activation: str = "gelu"

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "Arguments":
        return msgspec.convert(config, cls)

    def norm(self) -> Any:
        return nn.LayerNorm(self.hidden_size, self.norm_eps, bias=self.norm_bias)

    def attention_of(self, layer: int) -> tuple[int | None, float]:
        """How far a token sees to either side, and RoPE's base."""
        local = bool(layer % self.global_attn_every_n_layers)
        if self.layer_types:
            local = self.layer_types[layer] == "sliding_attention"
        rope = self.rope_parameters.get("sliding_attention" if local else "full_attention", {})
        if rope.get("rope_type", "default") != "default":
            raise ValueError(f"the rope_type {rope['rope_type']} is not supported")
        base = (local and self.local_rope_theta) or self.global_rope_theta
        return self.local_attention // 2 if local else None, rope.get("rope_theta", base)


def _activation(name: str) -> Any:
    if name not in ("gelu", "silu", "relu"):
        raise ValueError(f"the activation {name} is not supported")
    return getattr(nn, name)


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, args: Arguments, layer: int) -> None:
        super().__init__()
        size = args.hidden_size
        self.Wqkv = nn.Linear(size, 3 * size, bias=args.attention_bias)
        self.Wo = nn.Linear(size, size, bias=args.attention_bias)
        self.heads, (self.band, base) = args.num_attention_heads, args.attention_of(layer)
        self.rope = nn.RoPE(size // self.heads, base=base)

    def __call__(self, x: mx.array, cache: Any) -> Any:
        qkv = self.Wqkv(x).reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        packed, scale = isinstance(cache, Handle), qkv.shape[-1] ** -0.5
        q, k = (self.rope(qkv[at], offset=cache.offset if packed else 0) for at in (0, 1))
        if packed:
            cache.update_and_fetch(k, qkv[2])
            out = cache.attend(q, scale, Band(self.band))
        else:
            at = mx.arange(x.shape[1])
            near = mx.abs(at[:, None] - at) <= (self.band or len(at))
            out = mx.fast.scaled_dot_product_attention(q, k, qkv[2], scale=scale, mask=near)
            out = out.swapaxes(1, 2)
        return self.Wo(out.reshape(x.shape))


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, args: Arguments, layer: int) -> None:
        super().__init__()
        size, inner = args.hidden_size, args.intermediate_size
        self.attn_norm = args.norm() if layer else nn.Identity()
        self.attn, self.mlp_norm = _Attention(args, layer), args.norm()
        self.mlp = {
            "Wi": nn.Linear(size, 2 * inner, bias=args.mlp_bias),
            "Wo": nn.Linear(inner, size, bias=args.mlp_bias),
        }
        self.activation = _activation(args.hidden_activation)

    def __call__(self, x: mx.array, cache: Any) -> Any:
        x = x + self.attn(self.attn_norm(x), cache)
        inputs, gates = mx.split(self.mlp["Wi"](self.mlp_norm(x)), 2, axis=-1)
        return x + self.mlp["Wo"](self.activation(inputs) * gates)


class _Encoder(nn.Module):  # type: ignore[misc]
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.embeddings = {
            "tok_embeddings": nn.Embedding(args.vocab_size, args.hidden_size),
            "norm": args.norm(),
        }
        self.layers = [_Layer(args, layer) for layer in range(args.num_hidden_layers)]
        self.final_norm = args.norm()

    def __call__(self, tokens: mx.array, cache: Any) -> Any:
        x = self.embeddings["norm"](self.embeddings["tok_embeddings"](tokens))
        for layer, own in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            x = layer(x, own)
        return self.final_norm(x)


class Trunk(_Encoder):
    """For embedding and reranking. `encoder.py` runs it."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.args = args

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        named = {name.removeprefix("model."): weight for name, weight in weights.items()}
        return {name: weight for name, weight in named.items() if name.partition(".")[0] in self}

    def parts(self) -> EncoderParts:
        args, following = (
            self.args,
            [*(each.attn_norm for each in self.layers[1:]), self.final_norm],
        )
        layers = [
            EncoderLayerParts(
                [layer.attn.Wqkv],
                layer.attn.Wo,
                layer.mlp["Wi"],
                layer.mlp["Wo"],
                (layer.mlp_norm, following[at]),
                *args.attention_of(at),
            )
            for at, layer in enumerate(self.layers)
        ]
        return EncoderParts(
            tokens=self.embeddings["tok_embeddings"],
            norm=self.embeddings["norm"],
            layers=layers,
            heads=args.num_attention_heads,
            activation=args.hidden_activation,
            max_tokens=args.max_position_embeddings,
            gated=True,
            norms_residual=False,
        )


class Model(nn.Module):  # type: ignore[misc]
    """Outside a packed forward, each call is a whole text, and any cache is left alone."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        size = args.hidden_size
        self.model = _Encoder(args)
        self.head = {"dense": nn.Linear(size, size, bias=args.classifier_bias), "norm": args.norm()}
        self.lm_head = nn.Linear(size, args.vocab_size, bias=args.decoder_bias)
        self.activation = _activation(args.classifier_activation)

    @property
    def layers(self) -> Any:
        return self.model.layers

    def __call__(self, tokens: mx.array, cache: Any = None) -> Any:
        hidden = self.activation(self.head["dense"](self.model(tokens, cache)))
        return self.lm_head(self.head["norm"](hidden))

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        if "head.dense.weight" not in weights or "classifier.weight" in weights:
            raise ValueError("it has no masked language head")
        tied = {
            f"lm_head.{name.rpartition('.')[2]}": weight
            for name, weight in weights.items()
            if name.startswith("model.embeddings.tok_embeddings.")
        }
        return tied | {name.replace("decoder.", "lm_head."): w for name, w in weights.items()}
