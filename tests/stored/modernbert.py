"""Writes modernbert.json, with transformers' own ModernBERT. It needs PyTorch:

uv run --no-project --with torch --with transformers python tests/stored/modernbert.py
"""

import json
from pathlib import Path

import torch
import transformers

NAME = "answerdotai/ModernBERT-base"
# Longer than the local layers' reach, which is 64 tokens to either side.
TEXT = "The harbour office [MASK] at six, an hour before the first ferry leaves. " + (
    "Every boat that stays the night must give its [MASK], its length and its last port. " * 8
)

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForMaskedLM.from_pretrained(NAME, dtype=torch.float32).eval()
tokens = tokenizer(TEXT)["input_ids"]
masked = [at for at, token in enumerate(tokens) if token == tokenizer.mask_token_id]
with torch.no_grad():
    logits = model(torch.tensor([tokens])).logits[0, masked]
ids = torch.cat([logits.topk(4).indices, torch.arange(0, 50368, 2519).expand(len(masked), -1)], 1)
fixture = {
    "transformers": transformers.__version__,
    "tokens": tokens,
    "masked": masked,
    "ids": ids.tolist(),
    "logits": [[round(value, 4) for value in row] for row in logits.gather(1, ids).tolist()],
}
Path(__file__).with_suffix(".json").write_text(json.dumps(fixture) + "\n")
