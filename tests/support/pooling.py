"""Tiny seeded embedders and rerankers, in the files that sentence-transformers writes.

`python -m support.pooling_references` stores what that library makes of them.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from support.engines import ON_CPU
from support.models import CORPUS, write_model

REFERENCES = Path(__file__).parents[1] / "references/pooling.json"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL = (
    MINILM,
    MARCO,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
WORDS = sorted({word.strip('.,"').lower() for word in f"{CORPUS[0]} {CORPUS[2]}".split()})


def prose(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def assert_same_vectors(got, want):
    """A GPU's sums depend on the batch's size."""
    np.testing.assert_allclose(got, want, atol=0 if ON_CPU else 2e-5, rtol=0)


QUERY = "Where do the boats wait?"
TEXTS = ["Bread", CORPUS[0], "  Straße, naïve 潮水 🌊\n", prose(1, 70), prose(2, 700)]
"""The last is too long for any of the models."""

_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_PROMPTS = {"prompts": {"query": "the tide: ", "document": "down "}}
_JUDGING = (
    "<|im_start|>user\n{% for m in messages %}{% if m.role == 'system' %}Task: {% elif m.role == "
    "'query' %}\nQ: {% elif m.role == 'document' %}\nD: {% endif %}{{ m.content }}{% endfor %}"
    "<|im_end|>\n<|im_start|>assistant\n"
)


class Recipe(NamedTuple):
    model_type: str
    architecture: str
    pooling: dict | None = None
    modules: tuple[str, ...] = ()
    overall: dict | None = None

    @property
    def reranks(self):
        return self.pooling is None or "Encoder" in (self.overall or {}).get("model_type", "")


RECIPES = {
    "bert": Recipe("bert", "BertModel", {"pooling_mode_mean_tokens": True}, ("Normalize",)),
    "bert-every-module": Recipe(
        "bert",
        "BertModel",
        {"pooling_mode": _MODES, "include_prompt": False},
        ("Dense", "LayerNorm"),
        _PROMPTS | {"default_prompt_name": "document"},
    ),
    "xlm-roberta": Recipe("xlm-roberta", "XLMRobertaModel", {"pooling_mode_cls_token": True}),
    "modernbert": Recipe("modernbert", "ModernBertModel", {"pooling_mode": "mean"}, (), _PROMPTS),
    "qwen3": Recipe(
        "qwen3", "Qwen3Model", {"pooling_mode_lasttoken": True}, ("Normalize",), _PROMPTS
    ),
    "qwen3-every-mode": Recipe(
        "qwen3", "Qwen3Model", {"pooling_mode": _MODES, "include_prompt": False}, (), _PROMPTS
    ),
    "bert-scores": Recipe("bert", "BertForSequenceClassification"),
    "xlm-roberta-scores": Recipe("xlm-roberta", "XLMRobertaForSequenceClassification"),
    "modernbert-scores": Recipe("modernbert", "ModernBertForSequenceClassification"),
    "qwen3-classifier": Recipe("qwen3", "Qwen3ForSequenceClassification"),
    "qwen3-logits": Recipe(
        "qwen3", "Qwen3ForCausalLM", None, ("LogitScore",), {"model_type": "CrossEncoder"}
    ),
    "Qwen3-Reranker": Recipe("qwen3", "Qwen3ForCausalLM"),
}
LIMIT = 256


def write_pooling(parent, name, size=96):
    """Returns the folder, which has the recipe's name."""
    recipe, folder, draws = RECIPES[name], parent / name, np.random.default_rng(0)
    folder.mkdir()

    def save(file, shapes, more=None):
        tensors = {}
        for key, shape in shapes.items():
            noise = draws.standard_normal(shape, np.float32)
            is_scale = len(shape) == 1 and key.endswith("weight")
            tensors[key] = is_scale + noise * (0.25 if len(shape) == 1 else 1.5 / shape[1] ** 0.5)
        save_file(tensors | (more or {}), file, {"format": "pt"})

    if recipe.model_type == "qwen3":
        config, size = _write_decoder(folder, recipe, name, save), 64
    else:
        config, shapes = _encoder(recipe, size)
        save(folder / "model.safetensors", shapes)
        _write_tokenizer(folder, recipe.model_type)
    labels = {"id2label": {"0": "LABEL_0"}} if recipe.reranks else {}
    _put(folder / "config.json", config | labels | {"architectures": [recipe.architecture]})
    names = ["Transformer", *["Pooling"] * bool(recipe.pooling), *recipe.modules]
    if names[1:]:
        _write_modules(folder, recipe, names, size, save)
    return folder


def _put(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def _write_modules(folder, recipe, names, size, save):
    paths = {name: f"{at}_{name}" if at else "" for at, name in enumerate(names)}
    homes = {"LogitScore": "cross_encoder.modules"}
    kinds = {name: f"sentence_transformers.{homes.get(name, 'models')}.{name}" for name in names}
    _put(
        folder / "modules.json",
        [
            {"idx": at, "name": str(at), "path": paths[n], "type": kinds[n]}
            for at, n in enumerate(names)
        ],
    )
    task, call = {}, {"method": "forward", "method_output_name": "logits"}
    if "LogitScore" in names:
        task = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
        task["modality_config"] = {"text": call, "message": call | {"format": "flat"}}
    _put(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT} | task)
    if recipe.overall:
        _put(folder / "config_sentence_transformers.json", recipe.overall)
    wide = size * len(_MODES)
    configs = {
        "Pooling": {"word_embedding_dimension": size} | (recipe.pooling or {}),
        "Dense": {"in_features": wide, "out_features": 24},
        "LayerNorm": {"dimension": 24},
        "LogitScore": {"true_token_id": 70, "false_token_id": 80},
    }
    shapes = {
        "Dense": {"linear.weight": (24, wide), "linear.bias": (24,)},
        "LayerNorm": {"norm.weight": (24,), "norm.bias": (24,)},
    }
    for name in filter(configs.get, names):
        _put(folder / paths[name] / "config.json", configs[name])
        if name in shapes:
            save(folder / paths[name] / "model.safetensors", shapes[name])


def _encoder(recipe, size):
    """Returns the config, and the shapes of the tensors by the names that transformers gives."""
    kind, inner, shapes = recipe.model_type, 2 * size, {}
    config = {"model_type": kind, "vocab_size": 300, "hidden_size": size, "pad_token_id": 1}
    config |= {"intermediate_size": inner, "num_hidden_layers": 3, "num_attention_heads": 4}
    config |= {"max_position_embeddings": LIMIT + 2 * (kind == "xlm-roberta")}

    def add(name, *shape, bias=kind != "modernbert"):
        shapes.update({f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {}))

    prefix = {"bert": "bert.", "modernbert": "model."}.get(kind, "roberta.") * recipe.reranks
    if kind == "modernbert":
        config |= {"local_attention": 16, "global_attn_every_n_layers": 2}
        config |= dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 2)
        config |= {"classifier_pooling": "mean"}
        add(f"{prefix}embeddings.tok_embeddings", 300, size)
        for name in ("embeddings.norm", "final_norm"):
            add(prefix + name, size)
        for at in range(3):
            own = {"attn.Wqkv": (3 * size, size), "attn.Wo": (size, size), "mlp_norm": (size,)}
            own |= {"mlp.Wi": (2 * inner, size), "mlp.Wo": (size, inner)}
            for name, shape in (own | ({"attn_norm": (size,)} if at else {})).items():
                add(f"{prefix}layers.{at}.{name}", *shape)
        heads = {"head.dense": (size, size), "head.norm": (size,), "classifier": (1, size)}
    else:
        types = config["type_vocab_size"] = 2 if kind == "bert" else 1
        counts = {"word": 300, "position": config["max_position_embeddings"], "token_type": types}
        for name, count in counts.items():
            add(f"{prefix}embeddings.{name}_embeddings", count, size, bias=False)
        add(f"{prefix}embeddings.LayerNorm", size)
        for at in range(3):
            square = ("self.query", "self.key", "self.value", "output.dense")
            own = {f"attention.{name}": (size, size) for name in square}
            own |= {"intermediate.dense": (inner, size), "output.dense": (size, inner)}
            own |= {"attention.output.LayerNorm": (size,), "output.LayerNorm": (size,)}
            for name, shape in own.items():
                add(f"{prefix}encoder.layer.{at}.{name}", *shape)
        heads = {"classifier.dense": (size, size), "classifier.out_proj": (1, size)}
        if kind == "bert":
            heads = {"bert.pooler.dense": (size, size), "classifier": (1, size)}
    for name, shape in heads.items() if recipe.reranks else ():
        add(name, *shape, bias=kind != "modernbert" or name == "classifier")
    return config, shapes


def _write_tokenizer(folder, kind):
    letters = [*"abcdefghijklmnopqrstuvwxyz0123456789.,:?"]
    names = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS, *letters, *(f"##{c}" for c in letters)]
    vocabulary = {name: at for at, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(names[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pairs = {"bert": "$B:1 [SEP]:1", "xlm-roberta": "[SEP] $B [SEP]", "modernbert": "$B [SEP]"}
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] {pairs[kind]}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.enable_padding(length=32)  # all-MiniLM's file has both, and neither is meant
    tokenizer.enable_truncation(32)
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    config |= {"pad_token": "[PAD]", "sep_token": "[SEP]", "model_max_length": LIMIT}
    _put(folder / "tokenizer_config.json", config)


def _write_decoder(folder, recipe, name, save):
    template = _JUDGING if name in ("qwen3-classifier", "qwen3-logits") else None
    options = {"template": template} if template else {}
    write_model(folder, "qwen3", added=["<think>", "</think>"], tie_word_embeddings=True, **options)
    tensors, spec = load_file(folder / "model.safetensors"), folder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(spec))
    if recipe.pooling:  # as Qwen3-Embedding: no "model.", and a closing token that isn't its EOS
        tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
        tokenizer.post_processor = processors.TemplateProcessing(
            "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
        )
    content = json.loads(tokenizer.to_str())
    vocabulary = content["model"]["vocab"]
    for word, unused in (("yes", "ā"), ("no", "Ă")):
        if word not in vocabulary:
            vocabulary[word] = vocabulary.pop(unused)
    _put(spec, content)
    head = {"score.weight": (1, 64)} if "Classification" in recipe.architecture else {}
    save(folder / "model.safetensors", head, tensors)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    _put(
        folder / "tokenizer_config.json",
        config | {"pad_token": "<|endoftext|>", "model_max_length": LIMIT},
    )
    return json.loads((folder / "config.json").read_text()) | {"pad_token_id": 0}
