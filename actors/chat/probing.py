"""Finds the fewest changes with which a template renders every kind of history whole."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from stepfuse.actors.chat.history import (
    AS_TEXT,
    EVERY_FIX,
    REASONING_FIELDS,
    Fitting,
    Fix,
    paired,
)
from stepfuse.actors.chat.messages import Turn
from stepfuse.actors.chat.template import THOUGHT, Template
from stepfuse.actors.chat.tools.learning import NAMES

# System, user, assistant, empty assistant and tool's result. A digit is an assistant's turn with
# that many calls, and a plus after it adds text.
_CHATS = ("su", "ssu", "suasu", "uas", "uu", "uaau", "sau", "s", "ueu")
_TOOL_LOOPS = ("su1t", "u2tt", "u1+tau", "u1t1+t", "u1tu", "u1ts", "u1u", "uatu", "ua1ta1t")
_ROLES = {"s": "system", "u": "user", "a": "assistant", "e": "assistant", "t": "tool"}
_LABEL = re.compile(r"probe[0-9]+text")


def find_fitting(
    template: Template, fitting: Fitting, tools: Sequence[Any], with_calls: bool
) -> Fitting:
    """Keeps the fixes that `fitting` has, and adds those that the template needs."""
    kept, histories = fitting.fixes, list(map(_history, _CHATS + _TOOL_LOOPS * with_calls))
    fitting = fitting._replace(fixes=EVERY_FIX)
    possible = [each for each in histories if renders_whole(template, fitting, each, tools)]
    # The larger changes come first. Calls and results may each need the other's own form.
    larger = [AS_TEXT, Fix.SYSTEM_AS_USER, Fix.TEXT_BEFORE_CALLS, Fix.ALTERNATE]
    for fix in (EVERY_FIX, *larger, *reversed(Fix)):
        trial = fitting._replace(fixes=fitting.fixes & ~fix | kept)
        if trial != fitting and all(renders_whole(template, trial, h, tools) for h in possible):
            fitting = trial
    return fitting


def renders_whole(
    template: Template,
    fitting: Fitting,
    turns: list[Turn],
    tools: Sequence[Any],
    variables: dict[str, Any] | None = None,
) -> bool:
    """Whether every text and call of a history like this one is rendered, and in its order.

    Each text is swapped for a label, since a template may trim or quote the real one.
    """
    fitted = fitting.fit(_outline(turns))
    prompt = template.attempt(fitted, tools, **variables or {})
    # The system message may go anywhere: Mistral's templates put it before the last question.
    moves = fitted[0]["role"] == "system"
    if moves and not all(label in prompt for label in _labels(fitted[0])):
        return False
    remaining = iter(_LABEL.findall(prompt))
    in_order = all(label in remaining for turn in fitted[moves:] for label in _labels(turn))
    calls = sum("tool_calls" in turn for turn in fitted)
    return bool(prompt) and in_order and prompt.count(fitting.syntax.start) >= calls


def find_reasoning_field(template: Template, fitting: Fitting, tools: Sequence[Any]) -> str:
    """Where a replayed thought must go for the template to show it."""
    question, calling, result = _history("u1t")
    turns = [question, calling | {"reasoning_content": THOUGHT}, result]
    for field in (*REASONING_FIELDS, *["marked"] * bool(fitting.reasoning)):
        trial = fitting._replace(reasoning_field=field)
        prompt = template.attempt(trial.fit(turns), tools)
        # A template that knows no blocks may print the list as it is.
        if THOUGHT in prompt and not re.search("['\"]thinking['\"]", prompt):
            return field
    return "plain"


def _history(letters: str) -> list[Turn]:
    turns: list[Turn] = []
    for letter in re.findall(r".\+?", letters):
        if letter in _ROLES:
            turns.append({"role": _ROLES[letter], "content": "" if letter == "e" else "text"})
            continue
        calls = [
            {"id": f"call_{len(turns)}_{name}", "type": "function"}
            | {"function": {"name": name, "arguments": {"a_key": "text"}}}
            for name in NAMES[: int(letter[0])]
        ]
        turns.append(
            {"role": "assistant", "content": "text" * ("+" in letter), "tool_calls": calls}
        )
    return paired(turns)


def _outline(turns: list[Turn]) -> list[Turn]:
    labels = (f"probe{number}text" for number in count())
    outline = []
    for turn in turns:
        turn = turn | {"content": turn["content"] and next(labels)}
        if "reasoning_content" in turn:
            turn["reasoning_content"] = THOUGHT
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"a_key": next(labels)}}}
                for call in turn["tool_calls"]
            ]
        outline.append(turn)
    return outline


def _labels(turn: Turn) -> Iterator[str]:
    for part in (turn["content"], turn.get("tool_calls")):
        yield from _LABEL.findall(str(part))
