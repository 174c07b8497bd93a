"""The Lark grammar of all that follows the start marker of a reply's first call."""

import json
import re

from llguidance import regex_to_lark

from stepfuse.actors.text.vocabulary import Vocabulary
from stepfuse.actors.tools.parameters import Parameter, Signature
from stepfuse.actors.tools.syntax import ANY_ID, Joint, Syntax


def calls_grammar(
    signatures: list[Signature], syntax: Syntax, parallel: bool, vocabulary: Vocabulary
) -> str:
    return _Writer(syntax, parallel and syntax.between is not None, vocabulary).write(signatures)


class _Writer:
    def __init__(self, syntax: Syntax, parallel: bool, vocabulary: Vocabulary) -> None:
        self._syntax, self._parallel, self._vocabulary = syntax, parallel, vocabulary
        self._rules: list[str] = []

    def write(self, signatures: list[Signature]) -> str:
        calls = [self._call(f"f{at}", signature) for at, signature in enumerate(signatures)]
        start = f"start: {self._text(self._syntax.head)} call"
        return "\n".join([start, f"call: {' | '.join(calls)}", *self._rules, ""])

    def _call(self, name: str, signature: Signature) -> str:
        syntax = self._syntax
        if syntax.pairs:
            return self._pairs(name, signature)
        self._rules.append(f"{name}: %json {json.dumps(signature.schema)}")
        lead = self._text(signature.name + syntax.after_name.key)
        return f"{lead} {name} {self._close(syntax.after_json.close)}"

    def _pairs(self, name: str, signature: Signature) -> str:
        """Rule `name_I_J` begins with joint J, and has the parameters from the I-th on."""
        syntax, pairs = self._syntax, self._syntax.pairs
        assert pairs
        # A bare string's terminal ends with its end, so that the lexer knows where to stop.
        end = pairs.string_end or ""
        joints = {
            "name": Joint(*(signature.name + text for text in syntax.after_name)),
            "json": syntax.after_json,
            "bare": Joint(*(text.removeprefix(end) for text in pairs.after_string)),
        }
        for at, parameter in enumerate(signature.parameters):
            values = self._values(f"{name}_{at}", parameter, end)
            for kind, joint in joints.items():
                key = joint.key + parameter.name
                ways = [
                    f"{self._text(key + before)} {value} {name}_{at + 1}_{after}"
                    for before, value, after in values
                ]
                ways += [] if parameter.required else [f"{name}_{at + 1}_{kind}"]
                self._rules.append(f"{name}_{at}_{kind}: {' | '.join(ways)}")
        for kind, joint in joints.items():
            self._rules.append(
                f"{name}_{len(signature.parameters)}_{kind}: {self._close(joint.close)}"
            )
        return f"{name}_0_name"

    def _values(self, name: str, parameter: Parameter, end: str) -> list[tuple[str, str, str]]:
        """Each way to write a value: the text before it, its symbols, and the joint after it."""
        pairs = self._syntax.pairs
        assert pairs
        ways = []
        if parameter.schema:
            self._rules.append(f"{name}: %json {json.dumps(parameter.schema)}")
            ways.append((pairs.before_json, name, "json"))
        if parameter.bare:
            first = self._vocabulary.pieces(end)[0]
            lead = first if isinstance(first, str) else ""
            body = f"({parameter.bare}) & ~/(?s:.*){regex_to_lark(re.escape(end))}(?s:.*)/"
            self._rules.append(f"{name.upper()}: ({body}) {json.dumps(lead) if lead else ''}")
            rest = self._text(end.removeprefix(lead))
            ways.append((pairs.before_string, f"{name.upper()} {rest}", "bare"))
        return ways

    def _close(self, close: str) -> str:
        last = self._text(close + self._syntax.tail)
        if not self._parallel:
            return last
        return f"({last} | {self._text(f'{close}{self._syntax.between}')} call)"

    def _text(self, text: str) -> str:
        symbols = []
        for piece in self._vocabulary.pieces(text):
            if isinstance(piece, int):
                symbols.append(f"<[{piece}]>")
            else:
                regex = regex_to_lark(re.escape(piece)).replace(ANY_ID, "[a-zA-Z0-9]{9}")
                symbols.append(f"/{regex}/")
        return " ".join(symbols) or '""'
