"""Call syntaxes that can't be learnt from a template, which doesn't render them in full."""

from msgspec.structs import replace

from stepfuse.actors.chat.tools.syntax import Joint, Pairs, Syntax

HERMES = Syntax(
    start="<tool_call>",
    head='\n{"name": "',
    after_name=Joint('", "arguments": ', ""),
    after_json=Joint("", "}\n</tool_call>"),
    between='\n<tool_call>\n{"name": "',
    tail="",
)
"""Also the built-in syntax, for a template that has none."""

_JSON_LIST = Syntax(
    start="<|tool_call|>",
    head='[{"name": "',
    after_name=Joint('", "arguments": ', ""),
    after_json=Joint("", "}"),
    between=', {"name": "',
    tail="]",
)
_PYTHON_CALLS = Syntax(
    start="<|tool_call_start|>",
    head="[",
    after_name=Joint("(", "()"),
    after_json=Joint(", ", ")"),
    between=", ",
    tail="]<|tool_call_end|>",
    pairs=Pairs("=", '="', Joint('", ', '")'), None),
    notation="python",
)
_BY_CUE = {
    "<tool_call>": HERMES,  # SmolLM3
    "<|tool_call|>": _JSON_LIST,  # Granite 3
    "<|/tool|>": replace(_JSON_LIST, tail="]<|/tool_call|>"),  # Phi-4-mini
    "<|tool_list_start|>": _PYTHON_CALLS,  # LFM2
}

_HARMONY_TYPES = (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
HARMONY = Syntax(
    start=" to=functions",
    head=".",
    after_name=Joint("<|channel|>commentary json<|message|>", ""),
    after_json=Joint("", ""),
    between=None,
    tail="",
    indented=True,
    # The recipient may come before the channel or after it.
    other_starts=("<|channel|>commentary to=functions", "<|channel|>analysis to=functions"),
    other_leads=tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
        for kind in _HARMONY_TYPES
    ),
)


def described_in(prompt: str) -> Syntax | None:
    """The syntax that a prompt with tools asks for, where its template never renders a call."""
    return next((syntax for cue, syntax in _BY_CUE.items() if cue in prompt), None)


def with_variants(syntax: Syntax, source: str) -> Syntax:
    """Llama 3 also opens a call with its Python tag, or with the type that it saw tools have."""
    if not syntax.anchored or syntax.start != '{"name": "':
        return syntax
    starts = [syntax.start, '{"type": "function", "name": "']
    starts += [f"<|python_tag|>{start}" for start in starts if "<|start_header_id|>" in source]
    return replace(syntax, other_starts=tuple(starts[1:]))
