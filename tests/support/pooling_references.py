"""Stores what sentence-transformers and transformers give for the models in `pooling.py`.

It needs both, and PyTorch: run it with `just references`.
"""

import json
import tempfile
from pathlib import Path

from stepfuse.runtime.backends import startup

# Qwen3-Reranker's own, from its model card.
_LEAD = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_TASK = "Given a web search query, retrieve relevant passages that answer the query"


def _by_model_card(folder, pairs, limit):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lead, closing = (tokenizer.encode(text) for text in (_LEAD, _CLOSING))
    for query, document in pairs:
        body = tokenizer.encode(f"<Instruct>: {_TASK}\n<Query>: {query}\n<Document>: {document}")
        ids = lead + body[: limit - len(lead) - len(closing)] + closing
        logits = model(torch.tensor([ids])).logits[0, -1]
        yield logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()


def main():
    startup.import_mlx_lm()
    import numpy as np
    import sentence_transformers as library

    from support.pooling import LIMIT, MARCO, QUERY, REAL, RECIPES, REFERENCES, TEXTS, write_pooling

    found, pairs = {}, [(QUERY, text) for text in TEXTS]
    with tempfile.TemporaryDirectory() as scratch:
        sources = {name: str(write_pooling(Path(scratch), name)) for name in RECIPES}
        for name, source in (sources | {name: name for name in REAL}).items():
            if name == "Qwen3-Reranker":
                values = list(_by_model_card(source, pairs, LIMIT))
            elif name == MARCO or (name in RECIPES and RECIPES[name].reranks):
                model = library.CrossEncoder(source, device="cpu")
                # With a chat template it cuts a long prompt in another way than the models' makers.
                long = [] if name.startswith("qwen3") else [pairs[-1], (TEXTS[-1], TEXTS[-2])]
                values = model.predict([*pairs[:-1], *long])
            else:
                model = library.SentenceTransformer(source, device="cpu")
                vectors = np.vstack(
                    [model.encode(TEXTS), model.encode([QUERY], prompt_name="query")]
                )
                values = vectors[:, :: max(vectors.shape[1] // 24, 1)]
            found[name] = np.asarray(values, np.float64).round(6).tolist()
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in found.items()]
    version = f'"made by": "sentence-transformers {library.__version__}"'
    REFERENCES.parent.mkdir(exist_ok=True)
    REFERENCES.write_text("{\n" + ",\n".join([version, *lines]) + "\n}\n")


if __name__ == "__main__":
    main()
