"""The weights of BERT and its kin, under transformers' names. `encoder.py` runs them."""

import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import msgspec

from stepfuse.runtime.models.encoder import EncoderLayerParts, EncoderParts

_TRUNK_TENSOR = re.compile(r"(?:bert\.|roberta\.)?((?:embeddings\.\w+\.|encoder\.).*)")


class Arguments(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int | None = 1
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "Arguments":
        args = msgspec.convert(config, cls)
        if args.position_embedding_type != "absolute":
            raise ValueError(f"{args.position_embedding_type} positions are not supported")
        if args.is_decoder:
            raise ValueError("a BERT with is_decoder is not supported")
        return args


def _layer(args: Arguments) -> dict[str, Any]:
    size, inner = args.hidden_size, args.intermediate_size

    def output(inputs: int) -> dict[str, Any]:
        norm = nn.LayerNorm(size, args.layer_norm_eps)
        return {"dense": nn.Linear(inputs, size), "LayerNorm": norm}

    heads = {name: nn.Linear(size, size) for name in ("query", "key", "value")}
    return {
        "attention": {"self": heads, "output": output(size)},
        "intermediate": {"dense": nn.Linear(size, inner)},
        "output": output(inner),
    }


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args, size = args, args.hidden_size
        self.embeddings = {
            "word_embeddings": nn.Embedding(args.vocab_size, size),
            "position_embeddings": nn.Embedding(args.max_position_embeddings, size),
            "token_type_embeddings": nn.Embedding(args.type_vocab_size, size),
            "LayerNorm": nn.LayerNorm(size, args.layer_norm_eps),
        }
        self.encoder = {"layer": [_layer(args) for _ in range(args.num_hidden_layers)]}

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return {
            found[1].replace(".gamma", ".weight").replace(".beta", ".bias"): weight
            for name, weight in weights.items()
            if (found := _TRUNK_TENSOR.fullmatch(name))
        }

    def parts(self) -> EncoderParts:
        args, embeddings = self.args, self.embeddings
        layers = [
            EncoderLayerParts(
                qkv=[layer["attention"]["self"][name] for name in ("query", "key", "value")],
                output=layer["attention"]["output"]["dense"],
                up=layer["intermediate"]["dense"],
                down=layer["output"]["dense"],
                norms=(layer["attention"]["output"]["LayerNorm"], layer["output"]["LayerNorm"]),
            )
            for layer in self.encoder["layer"]
        ]
        first = 0 if args.model_type == "bert" else (args.pad_token_id or 0) + 1
        return EncoderParts(
            tokens=embeddings["word_embeddings"],
            norm=embeddings["LayerNorm"],
            layers=layers,
            heads=args.num_attention_heads,
            activation=args.hidden_act,
            max_tokens=args.max_position_embeddings - first,
            positions=embeddings["position_embeddings"],
            first_position=first,
            token_types=embeddings["token_type_embeddings"],
        )
