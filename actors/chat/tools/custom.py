"""Puts a custom tool's Lark grammar or regex inside a call, where its input is a string."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from stepfuse.actors.chat.tools.lark import LarkRules
from stepfuse.actors.chat.tools.strings import ended
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.sources import Grammar

_STRING, _REGEX = r'"(?:\\.|[^"\\\n])*"', r"/(?:\\.|[^/\\\n])+/"
_LARK_PIECE = re.compile(
    rf"(?P<skip>(?://|#).*|->\s*[\w-]+)|(?P<range>{_STRING}\s*\.\.\s*{_STRING})"
    rf"|(?P<string>{_STRING}i?)|(?P<regex>{_REGEX}[imslux]*)|(?P<imported>%import[^\n#/]*)"
    r"|(?P<ignore>%ignore)|(?P<refused>%\w+|[<@&]|~(?!\s*\d)|::)"
    r"|(?m:^[ \t]*[?!]?(?P<defined>[A-Za-z_][\w-]*)(?:\.-?\d+)?(?P<options>\s*\[.*?\])?\s*:(?!:))"
    r"|(?P<name>[A-Za-z_][\w-]*)|(?P<other>[\s\S])"
)
_REGEX_PIECE = re.compile(
    r"(?P<group>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)]|\((?:\?P?<\w+>)?|\))"
    r"|(?P<operator>\{[\d, ]+\}|[|*+?^$]|\\[Az])"
    r"|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\."
    r"|\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*\]|.",
    re.DOTALL,
)
_NEEDS_ESCAPE = '"\\\n\r\t\b\f'
# Those of Lark's common terminals that can match a character which JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def as_json_string(rules: LarkRules, grammar: Grammar) -> str:
    definitions, is_regular = _rewritten(grammar, None)
    if is_regular:
        return _nested(rules, r'"\"" T_START "\""', definitions)
    return rf'"\"" {_nested(rules, "", definitions)} "\""'


def as_bare_string(rules: LarkRules, grammar: Grammar, end: str, stops: Sequence[str]) -> str:
    """With its `end`."""
    first = rules.vocabulary.pieces(end)[0]
    definitions, is_regular = _rewritten(grammar, first if isinstance(first, str) else "")
    if not is_regular:
        return f"{_nested(rules, '', definitions)} {rules.text(end)}"
    terminal, rest = ended(rules, "T_START", end, stops)
    return f"{_nested(rules, terminal, definitions)} {rest}"


def _nested(rules: LarkRules, terminal: str, definitions: str) -> str:
    start = f"start: WHOLE\nWHOLE: {terminal}\n" if terminal else ""
    return rules.rule(f"%lark {{\n{start}{definitions}\n}}")


def _rewritten(grammar: Grammar, end: str | None) -> tuple[str, bool]:
    """Lark for a grammar's texts, and whether it is regular. They stand as they are before the
    plain text `end`, or with None, as JSON escapes them.

    A regular grammar becomes one terminal, `T_START`. The lexer never backs up, so it would
    otherwise take the backslash of a line's closing `\\n` for part of the line.
    """
    if grammar.kind == "regex":
        source = LLMatcher.grammar_from_regex(grammar.text)
        unanchored = re.sub(r"^\^|(?<!\\)\$$", "", grammar.text)
        text = f"start: /{regex_to_lark(unanchored, 'dw')}/" if unanchored else 'start: ""'
    else:
        source, text = LLMatcher.grammar_from_lark(grammar.text), grammar.text
    pieces = list(_LARK_PIECE.finditer(text))
    if refused := next((piece[0] for piece in pieces if piece["refused"]), None):
        raise ValueError(f"{refused} is not supported in a custom tool's grammar")
    if problem := LLMatcher.validate_grammar(source):
        raise ValueError(problem.splitlines()[0])
    is_regular = _is_regular(pieces)
    names = {"start": "T_START"}
    patterns: list[str] = []

    def renamed(name: str) -> str:
        return names.setdefault(name, f"T_{len(names)}") if is_regular else name

    def regex(pattern: str, flags: str = "") -> str:
        pattern = f"(?{flags}:{pattern})" if flags else pattern
        patterns.append(pattern)
        return f"/{''.join(_json_escaped(pattern)) if end is None else pattern}/"

    written = []
    for piece in pieces:
        if piece["defined"]:
            written.append(f"{renamed(piece['defined'])}{piece['options'] or ''}:")
        elif piece["name"]:
            written.append(renamed(piece[0]))
        elif piece["string"] and piece[0] != '""':
            plain = _unquoted(piece[0].removesuffix("i"))
            written.append(regex(regex_to_lark(re.escape(plain)), "i" * piece[0].endswith("i")))
        elif piece["range"]:
            low, high = (ord(_unquoted(side)) for side in re.findall(_STRING, piece[0]))
            written.append(regex(rf"[\x{{{low:x}}}-\x{{{high:x}}}]"))
        elif piece["regex"]:
            written.append(regex(*piece[0][1:].rsplit("/", 1)))
        elif piece["imported"]:
            for name, alias in re.findall(r"\b([A-Z_]+)\b(?:\s*->\s*(\w+))?", piece[0]):
                own = renamed(alias or name)
                written.append(
                    f"{own}: {regex(_COMMON[name])}\n"
                    if name in _COMMON
                    else f"%import common.{name} -> {own}\n"
                )
        elif not piece["skip"]:
            written.append(piece[0])
    if not is_regular:
        _check_lexing(patterns, end)
    return "".join(written), is_regular


def _unquoted(text: str) -> str:
    as_json = re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], text)
    return str(json.loads(as_json, strict=False))


def _check_lexing(patterns: list[str], end: str | None) -> None:
    """A regex with an open end could take the start of what follows it, and leave no way on."""
    watched = _NEEDS_ESCAPE if end is None else end
    matched = {}
    for pattern in patterns:
        atoms = [p[0] for p in _REGEX_PIECE.finditer(pattern) if not (p["group"] or p["operator"])]
        matched[pattern] = {c for c in watched for atom in atoms if _matches(atom, c)}
    for pattern, own in matched.items():
        if end is None:  # all escapes begin alike
            takes_too_much = own and own != set().union(*matched.values())
        else:
            takes_too_much = own and own == set(end)
        if takes_too_much and re.search(r"(?<!\\)[*+]\)*$", pattern):
            raise ValueError(
                f"/{pattern}/ could run past its end in this model's calls; "
                "write the grammar with no recursion and no %ignore"
            )


def _is_regular(pieces: list[re.Match[str]]) -> bool:
    uses: dict[str, set[str]] = {}
    current: set[str] = set()
    for piece in pieces:
        if piece["ignore"] or piece["options"]:
            return False
        if piece["defined"]:
            current = uses.setdefault(piece["defined"], set())
        elif piece["name"]:
            current.add(piece[0])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return True


def _json_escaped(pattern: str) -> Iterator[str]:
    """The pieces of a regex for the same texts, as they stand inside a JSON string."""
    dot_takes_all = [False]
    for piece in _REGEX_PIECE.finditer(pattern):
        text = piece[0]
        if text == ")":
            dot_takes_all.pop()
        elif piece["group"]:
            now = "s" in (piece["on"] or "") or (
                dot_takes_all[-1] and "s" not in (piece["off"] or "")
            )
            dot_takes_all[len(dot_takes_all) - text.endswith(")") :] = [now]
        elif text == ".":
            text = _escaped_class(r"[\s\S]" if dot_takes_all[-1] else r"[^\n]")
        elif not piece["operator"]:
            text = _escaped_class(text)
        yield text


def _matches(atom: str, character: str) -> bool:
    return allows(_first_bytes(atom), character.encode()[0])


@lru_cache(maxsize=1024)
def _first_bytes(atom: str) -> bytes:
    grammar = LLMatcher.grammar_from_lark(f"start: /{atom}/")
    return LLMatcher(_bytes(), grammar, log_level=0).compute_bitmask()


def _escaped_class(atom: str) -> str:
    """For a part of a regex that matches one character."""
    if not any(_matches(atom, chr(code)) for code in (*range(32), *b'"\\')):
        return atom
    escapes = [re.escape(json.dumps(c)[1:-1]) for c in _NEEDS_ESCAPE if _matches(atom, c)]
    return rf"(?:[{atom}&&[^\x22\\\x00-\x1f]]{''.join(f'|(?-i:{each})' for each in escapes)})"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
