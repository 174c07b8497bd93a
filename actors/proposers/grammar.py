"""Proposes what a grammar makes likely: the next key, the rest of an enum, closing brackets."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

from stepfuse.actors.grammar.masks import allows, is_narrow
from stepfuse.actors.grammar.shapes import Document, Opaque
from stepfuse.actors.proposers.acceptance import AcceptanceRate, best_offer
from stepfuse.actors.proposers.index import TokenIndex
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.runtime.engine.messages import Costs

_GAP, _GAP_TOKEN = "\0", -1
_MOST_KEYS = 512


def outline_of(schemas: Iterable[Any], compact: bool, vocabulary: Vocabulary) -> TokenIndex:
    """An instance of each schema with every key, and a gap in place of each value."""
    text = _GAP.join(_Sketch(schema, compact).of(schema, 8) for schema in schemas)
    pieces = (vocabulary.guidance.tokenize_str(piece) for piece in text.split(_GAP))
    return TokenIndex([token for piece in pieces for token in (*piece, _GAP_TOKEN)], (1, 2))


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


class GrammarProposer:
    name = "grammar"

    def __init__(self, script: TokenIndex, vocabulary: Vocabulary, prompt_length: int) -> None:
        self._script, self._vocabulary, self._read = script, vocabulary, prompt_length
        self._place = 0
        self._acceptance, self._is_offering = AcceptanceRate(0.8, weight=8), False

    def may_propose(self, tokens: Sequence[int], costs: Costs, rival: float) -> bool:
        return self._is_offering

    async def propose(self, proposal: Proposal) -> None:
        tokens = proposal.tokens
        for end in range(self._read + 1, len(tokens) + 1):
            self._place = next(
                iter(self._script.ends(tokens[end - 2 : end], self._place + 1)), self._place
            )
        self._read, place = len(tokens), self._place
        chances = repeat(self._acceptance.chance, proposal.room)
        count = best_offer(chances, proposal.row.costs, "sporadic").tokens
        self._is_offering = bool(count and proposal.grammar.matcher)
        for _ in range(count if self._is_offering else 0):
            token, place = self._likely(proposal, place)
            if token is None or not await proposal.offer(token):
                return

    def settle(self, proposed: int, accepted: int) -> None:
        self._acceptance.settle(proposed, accepted)

    def _likely(self, proposal: Proposal, place: int) -> tuple[int | None, int]:
        script, mask, matcher = self._script, proposal.masks[-1], proposal.grammar.matcher
        latest = [*proposal.tokens[-2:], *proposal.proposed][-2:]
        # Inside a string anything is allowed, and one familiar token means nothing.
        ends = script.ends(latest, place, 32) or script.ends(
            latest[1:], place, 32 * is_narrow(mask)
        )
        for end in ends:
            if script.tokens[end] == _GAP_TOKEN:
                break
            if allows(mask, script.tokens[end]):
                return script.tokens[end], end + 1
        forced = matcher.forced_bytes() if matcher else b""
        for ending in (b",", b"}", b"") if forced else ():
            token = self._vocabulary.guidance.tokenize_bytes(forced + ending)[0]
            if allows(mask, token):
                return token, place
        return None, place
