"""Which tokens a choice may take next, in whichever part of its reply it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import NamedTuple

from stepfuse.actors.grammar.compiler import Compiled
from stepfuse.actors.grammar.cursor import Cursor
from stepfuse.actors.grammar.markers import Marker
from stepfuse.actors.grammar.masks import Mask, allows, also_allowing, mask_of, only_token
from stepfuse.actors.text.vocabulary import Vocabulary


class Part(IntEnum):
    """A reply passes through some of these, in this order."""

    OPENING = auto()
    """The next token decides the part."""
    REASONING = auto()
    CONTENT = auto()
    CALL_START = auto()
    """The marker before a call, where no content can come before it."""
    CALLS = auto()


class Rule(NamedTuple):
    """Once a reply's content ends with `after`, `text` follows."""

    after: bytes
    text: bytes


class Rules(NamedTuple):
    """What a request allows. Its choices share this."""

    vocabulary: Vocabulary
    reasoning: tuple[Marker, Marker] | None = None
    """Its start and its end, if the model may reason."""
    reasoning_is_open: bool = False
    reasoning_budget: int | None = None
    """After this many tokens of reasoning, its end is due."""
    content: Compiled | None = None
    call_start: Marker | None = None
    calls: Compiled | None = None
    """All that follows the first `call_start`."""
    must_call: bool = False
    fills: tuple[Rule, ...] = ()


class _Place(NamedTuple):
    part: Part
    may_reason: bool = False
    seen: int = 0
    """Of the marker that ends this part."""
    due: tuple[int, ...] = ()
    """Tokens that must come next."""
    recent: bytes = b""
    reasoned: int = 0


class Guide:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        grammars = {Part.CONTENT: rules.content, Part.CALLS: rules.calls}
        self._cursors = {part: Cursor(grammar) for part, grammar in grammars.items() if grammar}
        self._recent = max((len(rule.after) for rule in rules.fills), default=0)
        self._place = _Place(Part.OPENING, may_reason=rules.reasoning is not None)
        if rules.reasoning_is_open:
            self._place = self._budgeted(_Place(Part.REASONING), 0)
        self._mask: tuple[Mask] | None = None

    @property
    def part(self) -> Part:
        return self._place.part

    @property
    def cursor(self) -> Cursor | None:
        """The grammar that is in force."""
        opening = self.part is Part.OPENING
        return self._cursors.get(Part.CONTENT if opening else self.part)

    @property
    def complete(self) -> bool:
        """Nothing but the end can follow."""
        cursor = self._cursors.get(self.part)
        return cursor is not None and cursor.complete

    @property
    def filling(self) -> bool:
        """A token that is forced now is a known continuation."""
        return self.part is Part.CALLS or bool(self._place.due)

    async def mask(self) -> Mask:
        self._mask = self._mask or (await self._compute_mask(),)
        return self._mask[0]

    async def forced(self) -> int | None:
        return only_token(await self.mask())

    def advance(self, token: int) -> Part:
        """Take a token that the mask allows and that is no EOS. Returns the part that it is in."""
        place = self._place
        if place.part is Part.OPENING:
            place = self._opened(token)
        part = place.part
        if place.due or (self._recent and part is Part.CONTENT):
            place = self._filled(place, token)
        if cursor := self._cursors.get(part):
            cursor.advance(token)
        elif marker := self._marker(part):
            seen = marker.after(place.seen, token)
            following = Part.OPENING if part is Part.REASONING else Part.CALLS
            place = _Place(following) if seen is None else place._replace(seen=seen)
        if place.part is Part.REASONING:
            place = self._budgeted(place, 1)
        self._place, self._mask = place, None
        return part

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Whatever is taken inside is rolled back."""
        place = self._place
        for cursor in self._cursors.values():
            cursor.mark()
        yield
        self._place, self._mask = place, None
        for cursor in self._cursors.values():
            cursor.roll_back()

    def _marker(self, part: Part) -> Marker | None:
        """What ends a part that has no grammar."""
        rules = self._rules
        return (
            rules.reasoning[1] if part is Part.REASONING and rules.reasoning else rules.call_start
        )

    def _budgeted(self, place: _Place, more: int) -> _Place:
        rules, reasoned = self._rules, place.reasoned + more
        if rules.reasoning_budget is None or not rules.reasoning or place.due:
            return place
        start, end = rules.reasoning
        spent = reasoned - (0 if rules.reasoning_is_open else len(start.tokens))
        return place._replace(reasoned=reasoned, due=end.tokens * (spent >= rules.reasoning_budget))

    def _opened(self, token: int) -> _Place:
        rules = self._rules
        if self._place.may_reason and rules.reasoning and token == rules.reasoning[0].tokens[0]:
            return _Place(Part.REASONING)
        not_content = rules.must_call or (rules.content and not allows(rules.content.first, token))
        if rules.call_start and not_content:
            return _Place(Part.CALL_START, due=rules.call_start.tokens)
        return _Place(Part.CONTENT)

    def _filled(self, place: _Place, token: int) -> _Place:
        vocabulary = self._rules.vocabulary
        text = place.recent + vocabulary.bytes[token]
        due = place.due[1:] if place.due[:1] == (token,) else ()
        for after, follows in () if place.due[:1] == (token,) else self._rules.fills:
            at = text.rfind(after, max(len(place.recent) - len(after) + 1, 0))
            if at >= 0 and follows.startswith(written := text[at + len(after) :]):
                due = tuple(vocabulary.guidance.tokenize_bytes(follows[len(written) :]))
                break
        return place._replace(due=due, recent=text[max(len(text) - self._recent, 0) :])

    async def _compute_mask(self) -> Mask:
        rules, place = self._rules, self._place
        bound = bool(rules.content or rules.must_call)
        mask: Mask = None
        if place.part is Part.OPENING and bound:
            mask = rules.content.first if rules.content and not rules.must_call else None
            starts = [
                rules.call_start,
                rules.reasoning[0] if rules.reasoning and place.may_reason else None,
            ]
            firsts = [marker.tokens[0] for marker in starts if marker]
            return also_allowing(mask, firsts) if mask else mask_of(firsts, rules.vocabulary.size)
        if cursor := self._cursors.get(place.part):
            mask = await cursor.mask()
        elif marker := self._marker(place.part):
            mask = marker.mask(place.seen, may_end=not bound)
        if place.due and allows(mask, place.due[0]):
            return mask_of(place.due[:1], rules.vocabulary.size)
        return mask
