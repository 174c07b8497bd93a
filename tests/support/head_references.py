"""Stores the drafts that other implementations make with the heads in `heads.py`.

transformers runs DeepSeek's and GLM's heads and Gemma's assistant, the dflash package its own, and
mlx-vlm those of Qwen and EAGLE-3. Each starts afresh for every draft, from the hidden states of the
stock mlx-lm model. It needs PyTorch: run it with `just references`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from stepfuse.runtime.backends import startup

startup.import_mlx_lm()

import mlx.core as mx  # noqa: E402
from mlx_lm.models.base import create_causal_mask  # noqa: E402
from mlx_lm.models.cache import KVCache  # noqa: E402
from mlx_lm.utils import load_model  # noqa: E402

from support.heads import CASES, write_pair  # noqa: E402
from support.models import tokens_for  # noqa: E402

FILE = Path(__file__).parents[1] / "references" / "heads.json"
PROMPT, DRAFTS = tokens_for(0, 30), 3
ROUNDS = ((1, 77), (3, 78), (0, 79), (2, 80), (0, 81))
"""How many drafts each round keeps, and the token that follows them."""


class Stock:
    """The model's outputs for a text."""

    def __init__(self, folder):
        self.model, self.config = load_model(folder, strict=False)
        self.text = self.model.get("language_model", self.model)
        self.outputs = []
        for layer in self.model.layers:
            layer.__class__ = self._noting(type(layer))

    def _noting(self, kind):
        def call(*given, **named):
            output = kind.__call__(*given, **named)
            self.outputs.append(output[0] if isinstance(output, tuple) else output)
            return output

        return type(kind.__name__, (kind,), {"__call__": call})

    def run(self, tokens, cache=None):
        """Returns each layer's output, and the final states."""
        self.outputs = []
        return self.outputs, self.text.model(mx.array([tokens]), cache=cache)


def _torch(array):
    import torch

    return torch.from_numpy(np.array(array))


def _chain(states, tokens, step):
    """`step` takes all the pairs so far, and returns the last one's next state and logits."""
    tokens = tokens[1:]
    for _ in range(DRAFTS):
        state, logits = step(states, tokens)
        states = np.concatenate([states, np.array(state)], axis=1)
        tokens = [*tokens, int(np.argmax(logits))]
        yield np.array(logits)


def _qwen(pair, stock, _):
    from mlx_vlm.speculative.drafters import qwen3_5_mtp
    from mlx_vlm.speculative.drafters.qwen3_5_mtp.split import Qwen3NextMTPSplitter

    text = stock.config | {"linear_conv_kernel_dim": 4}
    if text["model_type"] == "qwen3_next":
        text = Qwen3NextMTPSplitter().read_text_config(text)
    head = qwen3_5_mtp.Model(qwen3_5_mtp.ModelConfig.from_dict({"text_config": text}))
    stored = mx.load(str(pair.head / "model-mtp.safetensors"))
    head.load_weights(list(head.sanitize(stored).items()))

    def step(states, tokens):
        embedded = stock.text.model.embed_tokens(mx.array([tokens]))
        out = head._forward_hidden(embedded, mx.array(states), None, mx.arange(len(tokens))[None])
        return out[:, -1:], stock.text.lm_head(out[0, -1])

    return lambda tokens: _chain(np.array(stock.run(tokens[:-1])[1]), tokens, step)


def _transformers_mtp(pair, stock, scratch):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    (scratch / "model.safetensors").symlink_to(pair.head / "model-mtp.safetensors")
    config = {key: value for key, value in stock.config.items() if key != "head_dim"}
    (scratch / "config.json").write_text(
        json.dumps(config if "kv_lora_rank" in config else stock.config)
    )
    main = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(scratch), dtype=torch.float32
    )
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # it expects the real depth
    main.config.num_mtp_layers, main.config.mtp_mlp_layer_types = 1, ["sparse"]
    main.model.embed_tokens.weight.data = _torch(stock.text.model.embed_tokens.weight)
    main.lm_head.weight.data = _torch(stock.text.lm_head.weight)
    head = MtpModel.from_pretrained(main).eval()

    def step(states, tokens):
        positions = torch.arange(1, len(tokens) + 1)[None]
        out = head.forward_layer(0, _torch(states), positions, None, torch.tensor([tokens]))
        return out[:, -1:].numpy(), main.lm_head(out[0, -1]).numpy()

    return lambda tokens: _chain(np.array(stock.run(tokens[:-1])[1]), tokens, step)


def _eagle3(pair, stock, _):
    from mlx_vlm.speculative.drafters import eagle3

    config = json.loads((pair.head / "config.json").read_text())
    head = eagle3.Model(eagle3.ModelConfig.from_dict({"transformer_layer_config": config} | config))
    stored = head.sanitize(mx.load(str(pair.head / "model.safetensors")))
    stored.setdefault("embed_tokens.weight", stock.text.model.embed_tokens.weight)
    head.load_weights([(name.replace("midlayer", "layers.0"), w) for name, w in stored.items()])
    count = len(stock.model.layers)
    inputs_of = config.get("eagle_aux_hidden_state_layer_ids", (2, count // 2, count - 3))

    def step(states, tokens):
        mask = create_causal_mask(len(tokens), window_size=config.get("sliding_window"))
        out = head.layers[0](head.embed_tokens(mx.array([tokens])), mx.array(states), mask, None, 0)
        logits = np.full(len(head.embed_tokens.weight), -np.inf)
        logits[np.array(head._draft_to_target(mx.arange(len(head.d2t)), mx.int32))] = head._logits(
            out[0, -1]
        )
        return (head.norm(out) if config.get("norm_output") else out)[:, -1:], logits

    def drafts(tokens):
        outputs = stock.run(tokens[:-1])[0]
        joined = mx.concatenate([outputs[at - 1] for at in inputs_of], axis=-1)
        return _chain(np.array(head._prepare_target_hidden(joined)), tokens, step)

    return drafts


def _dflash(pair, stock, _):
    import torch
    from dflash.model import DFlashDraftModel, extract_context_feature

    head = DFlashDraftModel.from_pretrained(pair.head, dtype=torch.float32).eval()
    scale = getattr(stock.text.model, "embed_scale", 1)  # as dflash's own MLX code has it

    def drafts(tokens):
        outputs = [None, *map(_torch, stock.run(tokens[:-1])[0])]
        block = mx.array([[tokens[-1], *[head.mask_token_id] * DRAFTS]])
        out = head(
            position_ids=torch.arange(len(tokens) + DRAFTS)[None],
            noise_embedding=_torch(stock.text.model.embed_tokens(block) * scale),
            target_hidden=extract_context_feature(outputs, head.target_layer_ids),
        )
        return np.array(stock.text.lm_head(mx.array(out[0, 1:].numpy())))

    return drafts


def _assistant(pair, stock, _):
    import torch
    from transformers import Gemma4AssistantForCausalLM

    head = Gemma4AssistantForCausalLM.from_pretrained(pair.head, dtype=torch.float32).eval()
    trunk = stock.text.model

    def drafts(tokens):
        cache, length = [KVCache(), KVCache()], len(tokens) - 1
        state, token = _torch(stock.run(tokens[:-1], cache)[1][:, -1:]), tokens[-1]
        starts = {"sliding_attention": length - trunk.window_size, "full_attention": 0}
        shared = {
            kind: tuple(_torch(part[:, :, start:length]) for part in (own.keys, own.values))
            for (kind, start), own in zip(starts.items(), cache, strict=True)
        }
        for _ in range(DRAFTS):
            embedded = _torch(trunk.embed_tokens(mx.array([[token]])) * trunk.embed_scale)
            out = head(
                inputs_embeds=torch.cat([embedded, state], dim=-1),
                position_ids=torch.tensor([[length]]),
                shared_kv_states=shared,
            )
            state, token = out.last_hidden_state, int(out.logits.argmax())
            yield out.logits[0, 0].numpy()

    return drafts


def _rounds(name, folder):
    """Each draft's five likeliest tokens, with their logits."""
    pair, case = write_pair(folder, name), CASES[name]
    mtp = _qwen if name.startswith("qwen") else _transformers_mtp
    load = {"mtp": mtp, "eagle3": _eagle3, "dflash": _dflash, "assistant": _assistant}[case.method]
    drafts, tokens = load(pair, Stock(pair.model), folder), list(PROMPT)
    for kept, token in ROUNDS:
        best = [(np.argsort(-logits)[:5], logits) for logits in drafts(tokens)]
        yield [{int(at): round(float(logits[at]), 4) for at in ids} for ids, logits in best]
        tokens += [*(int(ids[0]) for ids, _ in best[:kept]), token]


if __name__ == "__main__":
    import torch

    lines = []
    for case_name in CASES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            rounds = list(_rounds(case_name, Path(scratch)))
        lines.append(f"{json.dumps(case_name)}: {json.dumps(rounds, separators=(',', ':'))}")
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
