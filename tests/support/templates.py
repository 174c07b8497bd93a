"""Real chat templates, read from outside, on a model that says what it is told to."""

import json
import os
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gpt2
from tokenizers import AddedToken, Tokenizer

from support.models import byte_level, write_model

FOLDER = Path(os.environ.get("STEPFUSE_TEST_DATA", ""), "templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
WIDTH, CONTEXT = 576, 12288
needs_templates = pytest.mark.skipif(not NAMES, reason="STEPFUSE_TEST_DATA has no templates")


def markers_of(name):
    return json.loads((FOLDER / "markers.json").read_text())[name]


def write_tokenizer(folder, name):
    """A small byte-level tokenizer with the family's marker tokens. Returns it, and the EOS ids."""
    markers, tokenizer = markers_of(name), Tokenizer.from_str(byte_level().to_str())
    tokenizer.add_special_tokens(
        [*filter(None, [markers["bos"]]), *markers["eos"], *markers["special"]]
    )
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in markers["added"]])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": markers["bos"] or None,
        "eos_token": markers["eos"][0],
        "chat_template": (FOLDER / f"{name}.jinja").read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer, [tokenizer.token_to_id(text) for text in markers["eos"]]


def write_scripted(folder, name, scripts=()):
    """A GPT-2 with one empty layer, whose logits follow from the position alone.

    Each of `scripts` has a prompt's length and the texts of its reply, which are encoded one by
    one. The model says those for as long as the masks allow, and else its EOS.
    """
    tokenizer, eos = write_tokenizer(folder, name)
    config = {
        "model_type": "gpt2",
        "n_ctx": CONTEXT,
        "n_positions": CONTEXT,
        "n_embd": WIDTH,
        "n_head": 9,
        "n_layer": 1,
        "layer_norm_epsilon": 1e-5,
        "vocab_size": WIDTH,
        "eos_token_id": eos,
    }
    wanted = np.full(CONTEXT, eos[0])
    for length, texts in scripts:
        tokens = [token for text in texts for token in tokenizer.encode(text).ids]
        wanted[length - 1 : length - 1 + len(tokens)] = tokens
    model = gpt2.Model(gpt2.ModelArgs.from_dict(config))
    weights = {key: mx.zeros(own.shape) for key, own in tree_flatten(model.parameters())}
    weights = {
        key.removeprefix("model."): own.T if ".c_" in key else own for key, own in weights.items()
    }
    weights["wte.weight"] = mx.eye(WIDTH)
    weights["wpe.weight"] = 1000 * mx.eye(WIDTH)[mx.array(wanted)]
    weights["ln_f.weight"] = mx.ones(WIDTH)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_random(folder, name):
    """The template on seeded random weights."""
    write_model(folder, "llama", vocab_size=WIDTH)
    eos = write_tokenizer(folder, name)[1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    return folder
