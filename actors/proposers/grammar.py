"""Proposes what a grammar makes likely: the next key, the rest of an enum, closing brackets."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any

from stepfuse.actors.grammar.masks import allows, is_narrow
from stepfuse.actors.grammar.shapes import Document, Opaque
from stepfuse.actors.proposers.acceptance import Odds, best_count
from stepfuse.actors.proposers.prediction import Script
from stepfuse.actors.proposers.proposal import Trial
from stepfuse.actors.vocabulary import Vocabulary

_GAP, _GAP_TOKEN = "\0", -1
_MOST_KEYS = 512


def outline_of(schemas: Iterable[Any], compact: bool, vocabulary: Vocabulary) -> Script:
    """An instance of each schema with every key, and a gap in place of each value."""
    text = _GAP.join(_Sketch(schema, compact).of(schema, 8) for schema in schemas)
    pieces = (vocabulary.guidance.tokenize_str(piece) for piece in text.split(_GAP))
    return Script([token for piece in pieces for token in (*piece, _GAP_TOKEN)])


class _Sketch:
    def __init__(self, root: Any, compact: bool) -> None:
        self._document, self._space, self._keys = Document(root), "" if compact else " ", 0

    def of(self, schema: Any, depth: int) -> str:
        with suppress(Opaque):
            for shape in self._document.shapes(schema) if depth and self._keys < _MOST_KEYS else ():
                if "object" in shape.types and (names := shape.names[:_MOST_KEYS]):
                    self._keys += len(names)
                    members = (self._member(n, shape.member(n), depth) for n in names)
                    return "{" + f",{self._space}".join(members) + "}"
                if "array" in shape.types and (items := shape.all("items", dict)):
                    return f"[{self.of(items[0], depth - 1)}]"
                if shape.types - {"null"} == {"string"}:
                    return f'"{_GAP}"'
        return _GAP

    def _member(self, name: str, schema: Any, depth: int) -> str:
        value = self.of(schema, depth - 1)
        # A space belongs to the token of the word after it, so it can't be told in advance.
        return f"{json.dumps(name, ensure_ascii=False)}:{self._space * (value != _GAP)}{value}"


class Outline:
    name = "grammar"

    def __init__(self, script: Script, vocabulary: Vocabulary, prompt_length: int) -> None:
        self._script, self._vocabulary, self._read = script, vocabulary, prompt_length
        self._place = 0
        self._odds = Odds(0.8, weight=8)

    async def propose(self, trial: Trial) -> None:
        tokens = trial.tokens
        for end in range(self._read + 1, len(tokens) + 1):
            self._place = next(
                iter(self._script.ends(tokens[end - 2 : end], self._place + 1)), self._place
            )
        self._read, place = len(tokens), self._place
        count = best_count(repeat(self._odds.chance, trial.room), trial.row.costs)
        for _ in range(count if trial.guide.cursor else 0):
            token, place = self._likely(trial, place)
            if token is None or not await trial.offer(token):
                return

    def settle(self, proposed: int, accepted: int) -> None:
        self._odds.settle(proposed, accepted)

    def _likely(self, trial: Trial, place: int) -> tuple[int | None, int]:
        script, mask, cursor = self._script, trial.masks[-1], trial.guide.cursor
        latest = [*trial.tokens[-2:], *trial.proposed][-2:]
        # Inside a string anything is allowed, and one familiar token means nothing.
        ends = script.ends(latest, place, 32) or script.ends(
            latest[1:], place, 32 * is_narrow(mask)
        )
        for end in ends:
            if script.tokens[end] == _GAP_TOKEN:
                break
            if allows(mask, script.tokens[end]):
                return script.tokens[end], end + 1
        forced = cursor.forced_bytes() if cursor else b""
        for ending in (b",", b"}", b"") if forced else ():
            token = self._vocabulary.guidance.tokenize_bytes(forced + ending)[0]
            if allows(mask, token):
                return token, place
        return None, place
