"""How a model writes tool calls. Checkpoints store this description.

Calls are `start head NAME ... close (between NAME ... close)* tail`, with the arguments either as
one JSON object or as pairs of a key and a value.
"""

import json
import re
from collections.abc import Sequence
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

Text = Annotated[str, Meta(min_length=1)]

ANY_ID = "pr0beCall"
"""Stands for nine letters or digits, where a family has the model write an id for each call."""
ANY_INDEX = "pr0beIndex"
"""Stands for a number, where a family has the model count its calls."""
BLANKS = {ANY_ID: "[a-zA-Z0-9]{9}", ANY_INDEX: "[0-9]{1,6}"}
"""The regex of each."""
BLANK = re.compile(f"({'|'.join(BLANKS)})")

Notation = Literal["json", "python", "marked"]
"""How values are written. `python` also takes `True`, `None` and single quotes. `marked` has bare
keys, and a marker on each side of a string."""


class Joint(NamedTuple):
    """The text after a name or a value."""

    key: str
    """If an argument follows, up to its key, or up to the JSON object."""
    close: str
    """If the call is over."""


class Pairs(Struct, frozen=True):
    before_json: Text
    before_string: Text
    after_string: Joint
    string_end: Text | None
    """The beginning of `after_string`, which ends a bare string. None if strings are JSON too."""

    @property
    def alike(self) -> bool:
        """Nothing marks a value as a string."""
        return self.before_json == self.before_string

    @property
    def string_ends(self) -> list[str]:
        """The texts that a bare string stops at. A lone quote counts only before a separator."""
        end = self.string_end or ""
        return [text[:2] for text in self.after_string] if len(end) == 1 else [end]


class Syntax(Struct, frozen=True, omit_defaults=True):
    start: Text
    head: str
    after_name: Joint
    after_json: Joint
    between: str | None
    """None if the template takes one call at a time."""
    tail: str
    compact: bool = False
    pairs: Pairs | None = None
    notation: Notation = "json"
    indented: bool = False
    """JSON may be spread over lines."""
    anchored: bool = False
    """A call begins as any JSON does, so it counts only at the start of a reply."""
    other_starts: tuple[Text, ...] = ()
    other_leads: tuple[Text, ...] = ()
    """What models also write in place of `after_name.key`, before a JSON object."""

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """All that follows `start`."""
        written = [name + self._arguments(arguments) for name, arguments in calls]
        text, numbers = self.head + (self.between or "").join(written) + self.tail, count()
        return re.sub(ANY_INDEX, lambda _: str(next(numbers)), text)

    def _arguments(self, arguments: dict[str, Any]) -> str:
        def dump(value: Any) -> str:
            separators = (",", ":") if self.compact else None
            return json.dumps(value, ensure_ascii=False, separators=separators)

        if not self.pairs:
            return self.after_name.key + dump(arguments) + self.after_json.close
        text, joint = "", self.after_name
        for key, value in arguments.items():
            bare = isinstance(value, str) and self.pairs.string_end is not None
            text += joint.key + key
            text += (
                self.pairs.before_string + value if bare else self.pairs.before_json + dump(value)
            )
            joint = self.pairs.after_string if bare else self.after_json
        return text + joint.close


def fixed_start(text: str) -> str:
    """A syntax's text up to its first blank."""
    return BLANK.split(text)[0]
