"""Answers a question from a few notes: python examples/retrieval.py [FILE.toml]

One runtime embeds the notes, reranks the nearest, and writes the answer.
"""

import sys
from pathlib import Path

import stepfuse

NOTES = [
    "The ferry to the island leaves from pier four at 7:15 every morning.",
    "The last ferry back from the island leaves at 18:40.",
    "Bicycles travel free on the ferry, but dogs need a ticket.",
    "The bakery on the square opens at six, and is closed on Mondays.",
    "The lighthouse has 212 steps, and can be climbed in summer.",
]
QUESTION = "When does the last ferry leave the island?"


def main(settings: str | Path) -> None:
    with stepfuse.SyncRuntime.open(settings) as runtime:
        # These vectors have unit length, so their dot products are their cosines.
        vectors = runtime.embed(NOTES, model="embed", prompt_name="document")
        query = runtime.embed(QUESTION, model="embed", prompt_name="query")
        nearest = [NOTES[at] for at in (vectors @ query).argsort()[-3:]]

        (best,) = runtime.rerank(QUESTION, nearest, model="rerank", top_n=1)
        print("Note:", note := nearest[best.index])

        messages = [{"role": "user", "content": f"{note}\n\n{QUESTION}"}]
        request = stepfuse.Request(messages=messages, max_tokens=40, temperature=0)
        print("Answer:", runtime.generate(request).text)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else Path(__file__).with_suffix(".toml"))
