"""Lark for strings that a model writes as they are, with no escapes, up to some end marker."""

import json
import re
from collections.abc import Sequence

from llguidance import LLMatcher, regex_to_lark

from stepfuse.actors.chat.tools.lark import LarkRules, escaped, literal, without
from stepfuse.actors.grammar.formats import FORMATS
from stepfuse.actors.grammar.shapes import Shape, type_of

_SCALARS = {
    "null": "null",
    "boolean": "true|false",
    "integer": "-?(0|[1-9][0-9]{0,17})",
    "number": r"-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,18}|(\.[0-9]{1,14})?e[-+][0-9]{1,2})",
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
LONGEST_SCALAR = 40
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def text_of(shape: Shape, strict: bool) -> str:
    """A terminal for the strings of this shape."""
    low, high = shape.span("minLength", "maxLength")
    terms = [f"/(?s:.{{{int(max(low, 0))},{'' if high >= 2**31 - 1 else int(high)}}})/"]
    if shape.values is not None:
        texts = [escaped(value) for value in shape.values if isinstance(value, str)]
        terms.append(f"/({'|'.join(texts)})/")
    for pattern in shape.all("pattern", str):
        term = f"/{regex_to_lark(_searching(pattern), 'dw')}/"
        if not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {term}")):
            terms.append(term)
        elif strict:
            raise ValueError(
                f"pattern {pattern} can't be enforced on this model's string arguments"
            )
    for name in shape.all("format", str):
        if name in FORMATS:
            terms.append(f"/{regex_to_lark(FORMATS[name])}/")
        elif strict:
            raise ValueError(f"format {name} can't be enforced on this model's string arguments")
    return " & ".join(terms)


def fits(shape: Shape, stops: Sequence[str]) -> bool:
    """Whether some string of this shape has none of `stops` in it."""
    listed = [""] if shape.values is None else [v for v in shape.values if isinstance(v, str)]
    return any(not any(stop in value for stop in stops) for value in listed)


def until(rules: LarkRules, text: str, end: str, stops: Sequence[str]) -> str:
    """The symbols of a `text` with none of `stops` in it, and then of its `end`."""
    terminal, rest = ended(rules, text, end, stops)
    return f"{rules.lexeme(terminal)} {rest}"


def ended(rules: LarkRules, text: str, end: str, stops: Sequence[str]) -> tuple[str, str]:
    """As `until`, but a terminal and the symbols after it."""
    if isinstance(first := rules.vocabulary.pieces(end)[0], int):
        return text, rules.text(end)
    # The terminal takes the end with it, so that the lexer knows where to stop.
    return f"{without(text, stops)} {literal(first)}", rules.text(end.removeprefix(first))


def scalars_of(shape: Shape, python: bool, strict: bool) -> list[str]:
    """Regexes for the numbers, booleans and nulls of this shape, where they look like strings."""
    if shape.values is not None:
        scalars = [json.dumps(v) for v in shape.values if type_of(v) in shape.types & set(_SCALARS)]
        found = [re.escape(text) for text in scalars if len(text) <= LONGEST_SCALAR]
    else:
        bounded = ("integer", "number") if strict and any(map(shape.all, BOUNDS)) else ()
        found = [text for kind, text in _SCALARS.items() if kind in shape.types - set(bounded)]
    words = "|".join(found).split("|") if python else ()
    return found + [word for word, as_json in PYTHON_WORDS.items() if as_json in words]


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal must match the whole text."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += "\0" if piece == "$" and not depth else piece
    anything = "(?s:.*)"
    opened = (branch[1:] if branch.startswith("^") else anything + branch for branch in branches)
    return "|".join(
        branch[:-1] if branch.endswith("\0") else branch + anything for branch in opened
    )
