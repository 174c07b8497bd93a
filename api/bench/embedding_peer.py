"""sentence-transformers as a benchmark's peer. It times itself, and talks in lines of JSON.

It imports nothing of stepfuse, so that the Python of another environment can run it.
"""

import json
import sys
import time
from importlib import import_module


def main(folder: str, assignments: str) -> None:
    options = dict(each.split("=", 1) for each in assignments.split(",") if each)
    batch_size, backend = int(options.pop("batch_size", 32)), options.pop("backend", "torch")
    replies, sys.stdout = sys.stdout, sys.stderr
    library = import_module("sentence_transformers")
    model = library.SentenceTransformer(folder, backend=backend, model_kwargs=options)
    print(file=replies, flush=True)
    for line in sys.stdin:
        requests, timings = json.loads(line)[1], []
        for request in requests:
            sent = time.perf_counter()
            model.encode(request["input"], batch_size=batch_size)
            timings.append({"sent": sent, "pieces": [], "ended": time.perf_counter()})
        for timing, request in zip(timings, requests, strict=True):
            tokens = model.tokenizer(request["input"], padding=False, truncation=True)["input_ids"]
            timing["tokens"] = sum(map(len, tokens))
        print(json.dumps(timings), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
