"""The chat requests of a benchmark's realistic loads. They are fixed, so figures compare."""

import json
import random
from pathlib import Path
from typing import Any

from stepfuse.config.errors import ConfigError
from stepfuse.config.loading import read_text

Task = tuple[str, dict[str, Any]]
"""A user's message, and further fields of the request."""

_RECORD = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "home_city": {"type": "string", "maxLength": 30},
        "employment_status": {"enum": ["employed", "student", "retired"]},
        "is_subscribed": {"type": "boolean"},
    },
    "required": ["full_name", "age", "home_city", "employment_status", "is_subscribed"],
    "additionalProperties": False,
}
_PEOPLE = (
    "The customer, Jane Doe, is 34, works in Lyon and subscribes.",
    "John Roe is a student of 21 from Leeds, with no subscription.",
    "Mary Major, 70, retired to Porto and still subscribes.",
    "Richard Miles is 45, employed in Oslo, and has cancelled.",
)
_TOOLS = ["read", "edit", "search", "test", "format"]
_QUESTIONS = (
    "Explain how a bicycle's gears work.",
    "Write a Python function that merges two sorted lists.",
    "List five things to check before a long car journey.",
    "Why is the sky blue?",
)
_PASSAGE = (
    "The harbour office opens at six, an hour before the first ferry leaves. Every boat that stays "
    "the night must give its name, its length and its last port. Fees are paid by the metre, and "
    "include water but not fuel. In a westerly gale the outer berths are closed, and their boats "
    "are moved behind the old wall. The crane can be booked on weekdays, for at most two hours. "
    "Lost property is kept for one month, and is then given to the lifeboat station."
)
_FILE = '''class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self):
        self.counts = {}

    def add(self, name, amount):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        self.counts[name] = self.counts.get(name, 0) + amount

    def remove(self, name, amount):
        if self.counts.get(name, 0) < amount:
            raise ValueError("there are not enough items")
        self.counts[name] -= amount

    def total(self):
        return sum(self.counts.values())

    def report(self):
        lines = []
        for name in sorted(self.counts):
            lines.append(f"{name}: {self.counts[name]}")
        return lines
'''


def tasks(kind: str, file: str | None) -> list[Task]:
    edit = f"Rename the class to Stock, and print the whole file.\n\n```python\n{_FILE}```"
    match kind:
        case "chat":
            return [(question, {}) for question in _QUESTIONS]
        case "record":
            return [(f"{person} Give that as JSON.", constrained(_RECORD)) for person in _PEOPLE]
        case "schemas":
            return [("Give an example in JSON.", constrained(each)) for each in _schemas(file)]
        case "quote":
            return [(f"Repeat this notice word for word.\n\n{_PASSAGE}", {})]
        case "edit":
            return [(edit, {})]
    return [(edit, {"prediction": {"type": "content", "content": _FILE}})]


def agent(draw: random.Random, number: int) -> tuple[list[dict[str, str]], list[str]]:
    """An agent's first messages, and the tool results that answer its next replies."""
    tools = "\n".join(f"- {name}(path): {name}s the file at a path." for name in _TOOLS)
    system = (
        f"You are a coding agent. Reply with one call, as JSON. The tools are:\n{tools}\n\n"
        + "".join(f"House rule {at}: {_PASSAGE}\n\nIts code:\n{_FILE}\n" for at in range(1, 6))
    )
    task = f"Ticket {draw.randrange(10**4)}. {_QUESTIONS[number % len(_QUESTIONS)]}"
    lines = _FILE.splitlines()
    results = ("\n".join(lines[at : at + 6]) for at in draw.sample(range(len(lines) - 6), 3))
    turns = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    return turns, [f"The tool's result:\n{result}\nMake your next call." for result in results]


def any_call() -> dict[str, Any]:
    path = {"path": {"type": "string", "maxLength": 40}}
    arguments = {"type": "object", "properties": path, "required": ["path"]}
    parts = {"name": {"enum": _TOOLS}, "arguments": arguments | {"additionalProperties": False}}
    closed = {"required": list(parts), "additionalProperties": False}
    return constrained({"type": "object", "properties": parts} | closed)


def gaps() -> list[dict[str, Any]]:
    """Texts with their middles left out, for a model that denoises."""
    words = _PASSAGE.split(" ")
    return [
        {
            "prompt": " ".join(words[:at]),
            "suffix": " " + " ".join(words[at + 6 :]),
            "ignore_eos": True,
        }
        for at in range(10, 74, 8)
    ]


def constrained(schema: Any) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def endless_records() -> dict[str, Any]:
    return constrained({"type": "array", "items": _RECORD, "minItems": 200})


def _schemas(file: str | None) -> list[Any]:
    try:
        lines = read_text(Path(file or "")).split("\n")
        return [json.loads(line)["schema"] for line in lines if line.strip()]
    except (ValueError, LookupError, TypeError) as error:
        problem = f"task=schemas needs file=, with a `schema` in each line of JSON ({error})"
        raise ConfigError(problem) from None
