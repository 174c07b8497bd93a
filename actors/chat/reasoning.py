"""Finds how a template marks reasoning, and which of its variables ask for more or less of it."""

import re
from collections.abc import Sequence
from typing import Any

from stepfuse.actors.chat.history import REASONING_FIELDS, with_reasoning
from stepfuse.actors.chat.reply import ReasoningFormat, ReplyFormat
from stepfuse.actors.chat.template import QUESTION, TAG, THOUGHT, Template, shared_start
from stepfuse.actors.chat.tools import families
from stepfuse.actors.chat.tools.learning import NAMES, TOOLS, CallStyle

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra", "persistent")
_USUAL_EFFORTS = ("low", "medium", "high")

# For templates that never render a thought.
_KNOWN = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<thought>", "</thought>"),
    ("<|channel>thought", "<channel|>"),
)
_FRAMES = (("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<response>", "</response>"))
_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = ReplyFormat(
    reasoning=ReasoningFormat("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    calls=families.HARMONY,
    content_starts=(
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    content_end=_NEXT_MESSAGE,
    framed=True,
)
"""gpt-oss writes a reply as several messages, each on a channel."""


def find_format(template: Template) -> ReplyFormat:
    """All but the call syntax, which is learnt with the help of this."""
    prompt = template.attempt([QUESTION])
    if prompt.endswith("<|start|>assistant") and "<|channel|>" in template.source:
        return HARMONY
    reasoning = _rendered(template) or _named(template)
    answered = template.attempt([QUESTION, {"role": "assistant", "content": "Yes"}], thinking=True)
    for start, end in _FRAMES:
        if start in answered and end in answered:
            return ReplyFormat(reasoning=reasoning, content_starts=(start,), content_end=end)
    return ReplyFormat(reasoning=reasoning)


def known_to_mlx_lm(template: Template) -> ReasoningFormat | None:
    own = template.tokenizer
    return ReasoningFormat(own.think_start, own.think_end) if own.has_thinking else None


def switches(template: Template) -> list[str]:
    """The variables that turn reasoning on and off."""
    on, off = (template.attempt([QUESTION], thinking=value) for value in (True, False))
    return ["enable_thinking", *["thinking"] * (on != off)]


def efforts(template: Template) -> list[str]:
    """The values of `reasoning_effort` that the template knows."""
    if "reasoning_effort" not in template.source:
        return []
    named = (
        e for e in EFFORTS if e in _USUAL_EFFORTS or re.search(f"['\"]{e}['\"]", template.source)
    )
    return [effort for effort in named if template.attempt([QUESTION], reasoning_effort=effort)]


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Some reasoning is never rounded down to none."""

    def distance(other: str) -> tuple[bool, int]:
        return other == "none" != effort, abs(EFFORTS.index(other) - EFFORTS.index(effort))

    return min(known, key=distance)


def _rendered(template: Template) -> ReasoningFormat | None:
    """The markers around a thought that the template writes, before an answer or a call."""
    call = CallStyle().call(NAMES[0], {}, 0, "probeCall")
    endings: list[dict[str, Any]] = [
        {"content": "probe answer"},
        {"content": "", "tool_calls": [call]},
    ]
    prompt = template.attempt([QUESTION], TOOLS, enable_thinking=True)
    for ending in endings:
        plain = template.attempt([QUESTION, {"role": "assistant"} | ending], TOOLS)
        for field in REASONING_FIELDS:
            turn = with_reasoning({"role": "assistant"} | ending, field, THOUGHT)
            text = template.attempt([QUESTION, turn], TOOLS, add_generation_prompt=False)
            before, _, after = text.partition(QUESTION["content"])[2].partition(THOUGHT)
            tags, end = list(TAG.finditer(before)), re.match(rf"(\s*)({TAG.pattern})(\s*)", after)
            # A tag that is there without the thought too is more likely the turn's header.
            if not (tags and end) or (tags[-1][0] in plain and "think" not in tags[-1][0].lower()):
                continue
            header = shared_start(prompt.partition(QUESTION["content"])[2], before)
            lead = before[len(header) : tags[-1].start()]
            start = before[tags[-1].start() :].rstrip()
            return ReasoningFormat(start, end[2], lead * lead.isspace(), end[1], end[3])
    return None


def _named(template: Template) -> ReasoningFormat | None:
    """Markers that the tokenizer or the template names. Its prompts tell their whitespace."""
    tokens, source = template.tokenizer.get_added_vocab(), template.source
    pairs = [pair for pair in _KNOWN if pair[0] in source]
    if own := known_to_mlx_lm(template):
        pairs.append((own.start, own.end))
    pairs += [pair for pair in _KNOWN if all(text in tokens for text in pair)]
    if not pairs:
        return None
    start, end = pairs[0]
    on, off = (template.attempt([QUESTION], enable_thinking=value) for value in (True, False))
    opened = re.search(rf"{re.escape(start)}(\s*)\Z", on)
    closed = re.search(rf"(\n?){re.escape(end)}(\s*)\Z", off)
    before_end = (opened[1] if opened else "") or (closed[1] if closed else "")
    return ReasoningFormat(start, end, "", before_end, closed[2] if closed else "")
