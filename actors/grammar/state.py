"""Tracks which tokens a choice may take next, and which stage of its reply each belongs to."""

import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stepfuse.actors.grammar.compiler import Compiled
from stepfuse.actors.grammar.markers import Marker, Stage, overlap_start
from stepfuse.actors.grammar.masks import (
    Mask,
    all_but,
    allows,
    also_allowing,
    forbidding,
    mask_of,
    only,
    only_token,
)
from stepfuse.actors.grammar.matcher import Matcher
from stepfuse.actors.grammar.turns import Turns
from stepfuse.actors.vocabulary import FIRST_MARK, Vocabulary

Piece = tuple[Stage, str]
"""Symbols of the reply, without the markers. A stage begins with a piece, even an empty one."""


class Rule:
    """Once a reply's content ends with `after`, `text` follows."""

    def __init__(self, after: str, text: str, vocabulary: Vocabulary) -> None:
        self.after, self.text, self._vocabulary = after.encode(), text.encode(), vocabulary
        self._tokens: dict[int, Sequence[int]] = {}
        self.tokens_from(0)

    def tokens_from(self, start: int) -> Sequence[int]:
        """Those of the text from a byte on, as a view, so that dropping the first is quick."""
        if start not in self._tokens:
            tokens = self._vocabulary.guidance.tokenize_bytes(self.text[start:])
            self._tokens[start] = memoryview(array("i", tokens))
        return self._tokens[start]


class Stages(NamedTuple):
    """The ways through a reply."""

    first: Stage
    exits: Mapping[Stage, tuple[Marker, ...]]
    needs_marker: bool
    """An opening stage can't be left by plain content."""
    closing: tuple[int, ...]
    """The tokens that end reasoning whose budget is spent."""
    label: tuple[int, ...]
    """Ordinary tokens that usually follow the one that opens reasoning, and are no part of it."""


class Rules(NamedTuple):
    """What a request allows. Its choices share this."""

    vocabulary: Vocabulary
    stages: Stages
    eos: frozenset[int]
    stop_tokens: frozenset[int]
    min_tokens: int
    reasoning_budget: int | None
    content: Compiled | None
    calls: Compiled | None
    must_call: bool
    fills: tuple[Rule, ...]
    burst_ends: Mapping[Stage, frozenset[int]]
    turns: Turns


class Burst(NamedTuple):
    """The mask stays as it is for `limit` tokens, unless one of `until` comes first."""

    limit: int
    until: frozenset[int]
    matcher: Matcher | None = None
    """Or else the mask is this matcher's, for as long."""


class _Place(NamedTuple):
    stage: Stage
    held: str = ""
    """Symbols that may turn out to begin a marker."""
    due: Sequence[int] = ()
    """Tokens that must come next."""
    recent: bytes = b""
    """The end of the content, for fill rules."""
    taken: int = 0
    opened_at: int = 0
    """How many tokens came before the reasoning's own."""
    reasoning_tokens: int = 0


class GrammarState:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._exits, self._vocabulary = rules, rules.stages.exits, rules.vocabulary
        self._matchers: dict[Stage, Matcher] = {}
        if rules.content:
            content = Matcher(rules.content)
            self._matchers = {Stage.CONTENT: content, Stage.FRAMED_CONTENT: content}
        if rules.calls:
            self._matchers[Stage.CALLS] = Matcher(rules.calls)
        self._recent = max((len(rule.after) for rule in rules.fills), default=0)
        self._place = self._budgeted(_Place(rules.stages.first))
        self._mask: tuple[Mask] | None = None

    @property
    def matcher(self) -> Matcher | None:
        """The grammar that is in force."""
        stage = self._place.stage
        return self._matchers.get(Stage.CONTENT if stage.is_opening else stage)

    @property
    def complete(self) -> bool:
        """Nothing but the end can follow."""
        matcher = self._matchers.get(self._place.stage)
        return matcher is not None and matcher.complete

    @property
    def filling(self) -> bool:
        """A token that is forced now is a known continuation."""
        place = self._place
        return place.stage is Stage.CALLS or bool(place.due or place.held)

    @property
    def reasoning_tokens(self) -> int:
        """So far, with its markers."""
        return self._place.reasoning_tokens

    def ends(self, token: int) -> bool:
        """Whether this token would end the reply. A request's stop token can't break a call."""
        rules = self._rules
        return token in rules.eos or (
            token in rules.stop_tokens and self._place.stage is not Stage.CALLS
        )

    def burst(self) -> Burst | None:
        """Returns None if the very next token may change the mask, whatever it is."""
        rules, place, limit = self._rules, self._place, sys.maxsize
        needs_marker = place.stage.is_opening and rules.stages.needs_marker
        if self.matcher or needs_marker or self.filling:
            return None
        if place.stage is Stage.REASONING and rules.reasoning_budget is not None:
            limit = place.opened_at + rules.reasoning_budget - place.taken
        if place.taken < rules.min_tokens:
            limit = min(limit, rules.min_tokens - place.taken)
        return Burst(limit, rules.burst_ends[place.stage]) if limit > 1 else None

    def masked_burst(self) -> Burst | None:
        """Returns None unless the grammar alone makes the next masks, and makes them quickly."""
        rules, place = self._rules, self._place
        matcher = self._matchers.get(place.stage)
        bans_ends = place.taken < rules.min_tokens and place.stage is not Stage.CALLS
        if not (matcher and matcher.is_pooled) or place.due or bans_ends:
            return None
        return Burst(sys.maxsize, rules.burst_ends[place.stage], matcher)

    async def mask(self) -> Mask:
        self._mask = self._mask or (await self._compute_mask(),)
        return self._mask[0]

    async def forced(self) -> int | None:
        mask, due = await self.mask(), self._place.due
        return due[0] if due and allows(mask, due[0]) else only_token(mask)

    def advance(self, token: int) -> list[Piece]:
        """Take a token that the mask allows and that doesn't end the reply."""
        before = self._place
        pieces, stage, held = self._take(before.stage, before.held, token)
        was_due = bool(before.due) and before.due[0] == token
        due = before.due[1:] if was_due and stage is not Stage.CALLS else ()
        place = _Place(stage, held, due, before.recent, before.taken + 1, *before[5:])
        if Stage.REASONING in (before.stage, stage):
            opened_at = place.taken + len(self._rules.stages.label)
            opened_at = place.opened_at if before.stage is Stage.REASONING else opened_at
            place = place._replace(opened_at=opened_at, reasoning_tokens=place.taken)
        elif self._recent and stage in (Stage.CONTENT, Stage.FRAMED_CONTENT):
            fresh = before.held * before.stage.is_opening + self._vocabulary.symbols[token]
            place = self._filled(place, self._vocabulary.bytes_of(fresh), was_due)
        self._place, self._mask = self._budgeted(place), None
        return pieces

    def rest(self) -> list[Piece]:
        """What was held back as the possible start of a marker, once the reply is over."""
        stage, held = self._place.stage, self._place.held
        if held and stage.is_opening:
            return [(Stage.CONTENT, held)] if self._may_be_content(held) else []
        return [(stage, held)] if held else []

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Whatever is taken inside is rolled back."""
        place = self._place
        for matcher in self._matchers.values():
            matcher.mark()
        yield
        self._place, self._mask = place, None
        for matcher in self._matchers.values():
            matcher.roll_back()

    def _take(self, stage: Stage, held: str, token: int | None) -> tuple[list[Piece], Stage, str]:
        """The pieces of `held` and then `token`, with the stage after them and what it holds."""
        text = held if token is None else held + self._vocabulary.symbols[token]
        if matcher := self._matchers.get(stage):
            for each in self._vocabulary.tokens_of(held) if held else ():
                matcher.advance(each)
            if token is not None:
                matcher.advance(token)
            return [(stage, text)], stage, ""
        markers = self._exits.get(stage, ())
        if not (markers or stage.is_opening):
            return [(stage, text)], stage, ""
        if not stage.is_opening:
            found = [(at, marker) for marker in markers if (at := text.find(marker.symbols)) >= 0]
            if not found:
                cut = min((overlap_start(text, m.symbols) for m in markers), default=len(text))
                return [(stage, text[:cut])], stage, text[cut:]
        elif agreeing := [marker for marker in markers if marker.agrees(text)]:
            if not (found := [(0, m) for m in agreeing if text.startswith(m.symbols)]):
                return [(stage, "")], stage, text
        else:
            return self._take(Stage.CONTENT, held, token)
        at, marker = min(found, key=lambda pair: pair[0])
        rest = text[at + len(marker.symbols) - marker.kept :]
        pieces, reached, held = self._take(marker.leads_to, rest, None)
        return [(stage, text[:at]), *pieces], reached, held

    def _budgeted(self, place: _Place) -> _Place:
        budget = self._rules.reasoning_budget
        if budget is None or place.stage is not Stage.REASONING or place.due:
            return place
        is_closing = place.held >= chr(FIRST_MARK)  # a marker of several tokens has begun
        spent = place.taken - place.opened_at >= budget and not is_closing
        return place._replace(due=self._rules.stages.closing) if spent else place

    def _filled(self, place: _Place, fresh: bytes, was_due: bool) -> _Place:
        text, due = place.recent + fresh, place.due
        for rule in () if was_due else self._rules.fills:
            at = text.rfind(rule.after, max(len(place.recent) - len(rule.after) + 1, 0))
            if at >= 0 and rule.text.startswith(written := text[at + len(rule.after) :]):
                due = rule.tokens_from(len(written))
                break
        return place._replace(due=due, recent=text[max(len(text) - self._recent, 0) :])

    def _may_be_content(self, held: str) -> bool:
        rules = self._rules
        if rules.stages.needs_marker or not (rules.content and held):
            return not rules.stages.needs_marker
        return Matcher(rules.content).accepts(self._vocabulary.tokens_of(held))

    async def _compute_mask(self) -> Mask:
        rules, place, size = self._rules, self._place, self._vocabulary.size
        stage = place.stage
        if self.matcher or place.due:  # such tokens may come by the hundred, with no step between
            await rules.turns.take()
        if stage.is_opening and (rules.content or rules.stages.needs_marker):
            mask: Mask = await self._opening_mask()
        elif matcher := self._matchers.get(stage):
            mask = await matcher.mask()
        else:
            must_go_on = stage is Stage.REASONING and (rules.content or rules.must_call)
            banned = rules.eos if must_go_on else frozenset()
            for marker in self._exits.get(Stage.CONTENT if stage.is_opening else stage, ()):
                banned |= marker.overshooting(place.held)
            mask = all_but(banned, size)
        if place.taken < rules.min_tokens and stage is not Stage.CALLS:
            ends = rules.eos | rules.stop_tokens
            mask = forbidding(mask, ends) if mask else all_but(ends, size)
        if place.due and allows(mask, place.due[0]):
            return only(place.due[0], size)
        return mask

    async def _opening_mask(self) -> bytes:
        """The markers that can still come, and beside them the content's grammar."""
        content, held = self._rules.content, self._place.held
        markers = self._exits.get(self._place.stage, ())
        nexts = {marker.next_token(held) for marker in markers if marker.agrees(held)}
        if not content or not self._may_be_content(held):
            return mask_of(nexts, self._vocabulary.size)
        if not held:
            return also_allowing(content.first, nexts)
        matcher = Matcher(content)
        for token in self._vocabulary.tokens_of(held):
            matcher.advance(token)
        return also_allowing(await matcher.mask(), nexts)
