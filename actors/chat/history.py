"""Fits a conversation to what a template can render, without losing any of its text."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from enum import Flag, auto
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from stepfuse.actors.chat.messages import IMAGE, Turn
from stepfuse.actors.chat.reply import ReasoningFormat
from stepfuse.actors.chat.tools.learning import CallStyle
from stepfuse.actors.chat.tools.syntax import Syntax

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan", "blocks")
"""Where templates look for a turn's reasoning. `blocks` means a typed part of its content."""
_FILLER = "..."


class Fix(Flag):
    """A change to a history that some templates need. Each has a function of its name below."""

    NINE_CHARACTER_IDS = auto()
    ONE_SYSTEM = auto()
    LATE_SYSTEM_AS_USER = auto()
    SYSTEM_AS_USER = auto()
    STRAY_RESULTS_AS_USER = auto()
    MERGE_SAME_ROLE = auto()
    ONE_CALL_A_TURN = auto()
    TEXT_BEFORE_CALLS = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_AS_USER = auto()
    USER_FIRST = auto()
    ALTERNATE = auto()
    NO_EMPTY_REPLY = auto()


AS_TEXT = Fix.CALLS_AS_TEXT | Fix.RESULTS_AS_USER
EVERY_FIX = ~Fix(0)
PLAINEST = EVERY_FIX & ~(Fix.ONE_CALL_A_TURN | Fix.TEXT_BEFORE_CALLS)
"""Leaves only users' and assistants' texts, in turns. Any template can render those."""


class Fitting(NamedTuple):
    fixes: Fix
    syntax: Syntax
    style: CallStyle
    reasoning: ReasoningFormat | None
    reasoning_field: str
    """One of `REASONING_FIELDS`. Else reasoning goes into the content, `marked` or `plain`."""

    def fit(self, turns: list[Turn]) -> list[Turn]:
        turns = self._reasoning_as_text(turns)
        steps: list[tuple[Fix, Callable[[list[Turn]], list[Turn]]]] = [
            (Fix.NINE_CHARACTER_IDS, _nine_character_ids),
            (Fix.ONE_SYSTEM, _one_system),
            (Fix.LATE_SYSTEM_AS_USER, _late_system_as_user),
            (Fix.SYSTEM_AS_USER, _system_as_user),
            (Fix.MERGE_SAME_ROLE, _merge_same_role),
            (Fix.STRAY_RESULTS_AS_USER, _stray_results_as_user),
            (Fix.ONE_CALL_A_TURN, _one_call_a_turn),
            (Fix.CALLS_AS_TEXT, self._calls_as_text),
            (Fix.RESULTS_AS_USER, _results_as_user),
            (Fix.MERGE_SAME_ROLE, _merge_same_role),
            (Fix.TEXT_BEFORE_CALLS, _text_before_calls),
            (Fix.USER_FIRST, _user_first),
            (Fix.ALTERNATE, _alternate),
            (Fix.NO_EMPTY_REPLY, _no_empty_reply),
        ]
        for fix, step in steps:
            turns = step(turns) if fix in self.fixes else turns
        if self.style != CallStyle():
            turns = _restyled(turns, self.style)
        return [
            with_reasoning(turn, self.reasoning_field, turn["reasoning_content"])
            if "reasoning_content" in turn
            else turn
            for turn in turns
        ]

    def _reasoning_as_text(self, turns: list[Turn]) -> list[Turn]:
        if self.reasoning_field in REASONING_FIELDS:
            return turns
        marks = self.reasoning
        asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
        fitted = []
        for at, turn in enumerate(turns):
            if thought := turn.get("reasoning_content"):
                turn = _without(turn, "reasoning_content")
                if marks and self.reasoning_field == "marked":
                    inside = marks.before_end + thought + marks.before_end
                    turn["content"] = marks.start + inside + marks.end + marks.gap + turn["content"]
                elif at > asked or not marks:  # such a template drops earlier thoughts by design
                    turn["content"] = _joined(thought, turn["content"])
            fitted.append(turn)
        return fitted

    def _calls_as_text(self, turns: list[Turn]) -> list[Turn]:
        syntax, fitted = self.syntax, []
        for turn in turns:
            functions = [call["function"] for call in turn.get("tool_calls", ())]
            if calls := [(function["name"], function["arguments"]) for function in functions]:
                groups = [[call] for call in calls] if syntax.between is None else [calls]
                written = [syntax.start + syntax.write(group) for group in groups]
                content = _joined(turn["content"], *written, separator="\n")
                turn = _without(turn, "tool_calls") | {"content": content}
            fitted.append(turn)
        return fitted


def with_reasoning(turn: Turn, field: str, thought: str) -> Turn:
    if field != "blocks":
        return turn | {field: thought}
    blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": turn["content"]}]
    return turn | {"content": blocks}


def paired(turns: list[Turn]) -> list[Turn]:
    """Gives every call an id, and puts each result's id and name on it, in the calls' order.

    Many templates show no ids, so their order is all that ties results to calls.
    """
    fitted: list[Turn] = []
    for number, (turn, results) in enumerate(_with_results(turns)):
        calls = [
            call | {"id": call["id"] or _short_id(f"{number} {at}")}
            for at, call in enumerate(turn.get("tool_calls", ()))
        ]
        places = {call["id"]: at for at, call in enumerate(calls)}
        answered = {result.get("tool_call_id") for result in results}
        waiting = (call for call in calls if call["id"] not in answered)
        for at, result in enumerate(results):
            if "tool_call_id" not in result and (call := next(waiting, None)):
                results[at] = {
                    "name": call["function"]["name"],
                    "tool_call_id": call["id"],
                } | result
        if not any(IMAGE in result["content"] for result in results):  # images keep their order
            results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        fitted += [turn | {"tool_calls": calls} if calls else turn, *results]
    return fitted


def _with_results(turns: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn, with the results that follow it if it has calls."""
    at = 0
    while at < len(turns):
        end = at + 1
        while "tool_calls" in turns[at] and end < len(turns) and turns[end]["role"] == "tool":
            end += 1
        yield turns[at], turns[at + 1 : end]
        at = end


def _nine_character_ids(turns: list[Turn]) -> list[Turn]:
    fitted = []
    for turn in turns:
        if turn["role"] == "tool":
            turn = turn | {"tool_call_id": _short_id(turn.get("tool_call_id", ""))}
        elif calls := turn.get("tool_calls"):
            turn = turn | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in calls]}
        fitted.append(turn)
    return fitted


def _restyled(turns: list[Turn], style: CallStyle) -> list[Turn]:
    fitted, ids = [], {}
    for turn in turns:
        calls = []
        for at, call in enumerate(turn.get("tool_calls", ())):
            calls.append(style.call(**call["function"], index=at, id=call["id"]))
            ids[call["id"]] = calls[-1]["id"]
        if turn.get("tool_call_id") in ids:
            turn = turn | {"tool_call_id": ids[turn["tool_call_id"]]}
        fitted.append(turn | {"tool_calls": calls} if calls else turn)
    return fitted


def _one_system(turns: list[Turn]) -> list[Turn]:
    count = _leading_systems(turns)
    return _merge_same_role(turns[:count]) + turns[count:]


def _late_system_as_user(turns: list[Turn]) -> list[Turn]:
    """It stays in its place: moved to the front, it would void the cached prefix. After a result
    it joins that, since a user's turn makes templates drop the reasoning before it."""
    fitted = turns[: _leading_systems(turns)]
    for turn in turns[len(fitted) :]:
        if turn["role"] == "system" and fitted[-1]["role"] == "tool":
            fitted[-1] = _merged([fitted[-1], turn])
        else:
            fitted.append(turn | {"role": "user"} if turn["role"] == "system" else turn)
    return fitted


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    count = _leading_systems(turns)
    count += count < len(turns) and turns[count]["role"] == "user"
    return _merge_same_role([turn | {"role": "user"} for turn in turns[:count]]) + turns[count:]


def _merge_same_role(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    for role, group in groupby(turns, itemgetter("role")):
        run = list(group)
        fitted += run if role == "tool" else [_merged(run)]
    return fitted


def _merged(run: list[Turn]) -> Turn:
    optional = {
        "reasoning_content": _joined(*(turn.get("reasoning_content", "") for turn in run)),
        "tool_calls": [call for turn in run for call in turn.get("tool_calls", ())],
    }
    content = _joined(*(turn["content"] for turn in run))
    return run[0] | {"content": content} | {key: own for key, own in optional.items() if own}


def _stray_results_as_user(turns: list[Turn]) -> list[Turn]:
    """Those that don't follow a call."""
    groups = _with_results(turns)
    return [t for turn, results in groups for t in (*_results_as_user([turn]), *results)]


def _results_as_user(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    for role, run in groupby(turns, itemgetter("role")):
        if role == "tool":
            tagged = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            fitted.append({"role": "user", "content": "\n".join(tagged)})
        else:
            fitted += run
    return fitted


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    fitted = []
    for turn, results in _with_results(turns):
        waiting: list[Any] = list(turn.get("tool_calls", ()))
        if not waiting:
            fitted.append(turn)
        # A call comes just before its result, or after them all if it has none.
        for result in [*results, *[None] * len(waiting)]:
            own = [c for c in waiting if not result or c["id"] == result.get("tool_call_id")]
            if call := next(iter(own or waiting), None):
                waiting.remove(call)
                fitted.append(turn | {"tool_calls": [call]})
                turn = {"role": "assistant", "content": ""}
            fitted += [result] if result else []
    return fitted


def _text_before_calls(turns: list[Turn]) -> list[Turn]:
    fitted = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            fitted.append({"role": "assistant", "content": turn["content"]})
            turn = turn | {"content": ""}
        fitted.append(turn)
    return fitted


def _user_first(turns: list[Turn]) -> list[Turn]:
    count = _leading_systems(turns)
    if count < len(turns) and turns[count]["role"] == "user":
        return turns
    return [*turns[:count], {"role": "user", "content": _FILLER}, *turns[count:]]


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates want users and assistants to take turns, leaving calls aside."""
    fitted, last = [], ""
    for turn in turns:
        if turn["role"] in ("user", "assistant") and "tool_calls" not in turn:
            if turn["role"] == last:
                other = "assistant" if last == "user" else "user"
                fitted.append({"role": other, "content": _FILLER})
            last = turn["role"]
        fitted.append(turn)
    return fitted


def _no_empty_reply(turns: list[Turn]) -> list[Turn]:
    return [
        turn | {"content": _FILLER}
        if turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn
        else turn
        for turn in turns
    ]


def _leading_systems(turns: list[Turn]) -> int:
    return next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def _short_id(id: str) -> str:
    if re.fullmatch("[a-zA-Z0-9]{9}", id):
        return id
    return hashlib.sha256(json.dumps(id).encode()).hexdigest()[:9]


def _joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}
