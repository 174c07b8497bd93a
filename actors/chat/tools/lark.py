"""Collects the rules of a Lark grammar, for llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from llguidance import regex_to_lark

from stepfuse.actors.chat.tools.syntax import BLANK, BLANKS, Joint
from stepfuse.actors.vocabulary import Vocabulary

_BITS = 64
ANY_BYTES = r"~/[^\s\S]/"
"""Unlike `.*`, it takes broken UTF-8 too, so llguidance sees at once that its negation is empty.
With `.*` it would search through every count of a `maxLength`, and run out of fuel in mid-reply."""

Way = tuple[str, str]
"""The symbols of a key and its value, and the name of the joint that follows them."""


class Member(NamedTuple):
    """A property of an object, or an argument of a call."""

    required: bool
    ways: list[Way]


class LarkRules:
    def __init__(self, vocabulary: Vocabulary, prefix: str) -> None:
        self.vocabulary = vocabulary
        self.lines: list[str] = []
        self._names = (f"{prefix}_{number}" for number in count())
        self._by_body: dict[str, str] = {}

    def fresh(self) -> str:
        return next(self._names)

    def rule(self, body: str) -> str:
        if body not in self._by_body:
            self._by_body[body] = self.fresh()
            self.lines.append(f"{self._by_body[body]}: {body}")
        return self._by_body[body]

    def lexeme(self, body: str) -> str:
        """Text that is matched as one regex."""
        name = self.fresh().upper()
        self.lines.append(f"{name}: {body}")
        return name

    def text(self, text: str) -> str:
        """A template's text, with its special tokens and its blanks."""
        symbols = []
        for piece in self.vocabulary.pieces(text):
            if isinstance(piece, int):
                symbols.append(f"<[{piece}]>")
            else:
                symbols.append(f"/{BLANK.sub(lambda blank: BLANKS[blank[0]], escaped(piece))}/")
        return " ".join(symbols) or '""'

    def members(
        self, members: Sequence[Member], others: list[Way], joints: Mapping[str, Joint]
    ) -> str:
        """Members in any order, and any number of `others`. `joints` has symbols, and the first of
        them begins the whole.

        The rules carry a bit for each member that has come. Optional ones that get no bit may come
        twice, and with more required ones than bits, the order is the schema's.
        """
        required = sum(member.required for member in members)
        if required > _BITS:
            return self.members_in_order(members, joints)
        ranked = sorted(members, key=lambda member: not member.required)
        tracked, name = ranked[:_BITS], self.fresh()
        loose = [way for member in ranked[_BITS:] for way in member.ways] + others
        same = "::_" if tracked else ""
        ways = [f"{symbols} {name}_{after}{same}" for symbols, after in loose] + [
            f"{symbols} {name}_{after}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(tracked)
            for symbols, after in member.ways
        ]
        any_left = "" if loose else f" %if not(is_ones([0:{len(tracked)}]))"
        none_missing = f" %if is_ones([0:{required}])" if required else ""
        self.lines += [f"{name}{same}: {' | '.join(ways)}"] if ways else []
        for kind, joint in joints.items():
            more = [f"{joint.key} {name}{same}{any_left}"] if ways else []
            self.lines.append(
                f"{name}_{kind}{same}: {' | '.join([*more, joint.close + none_missing])}"
            )
        return f"{name}_{next(iter(joints))}{'::0' if tracked else ''}"

    def members_in_order(self, members: Sequence[Member], joints: Mapping[str, Joint]) -> str:
        """Rule `name_I_J` begins with joint J, and has the members from the I-th on."""
        name = self.fresh()
        for at, member in enumerate(members):
            for kind, joint in joints.items():
                ways = [f"{joint.key} {own} {name}_{at + 1}_{after}" for own, after in member.ways]
                ways += [] if member.required else [f"{name}_{at + 1}_{kind}"]
                self.lines.append(f"{name}_{at}_{kind}: {' | '.join(ways)}")
        self.lines += [f"{name}_{len(members)}_{kind}: {j.close}" for kind, j in joints.items()]
        return f"{name}_0_{next(iter(joints))}"


def escaped(text: str) -> str:
    """A text as part of a Lark regex."""
    return regex_to_lark(re.escape(text))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def none_of(regex: str, texts: Sequence[str]) -> str:
    """A terminal for all that a regex matches but these texts."""
    return f"/{regex}/ & ~/({'|'.join(map(escaped, texts))})/" if texts else f"/{regex}/"


def without(terminal: str, texts: Sequence[str]) -> str:
    """What a terminal matches, if none of these texts is in it."""
    return f"(({terminal}) & ~(/(?s:.*)({'|'.join(map(escaped, texts))})/ {ANY_BYTES}))"
