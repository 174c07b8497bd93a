"""How a model lays out a reply. Its grammar and its parser both follow from this description."""

from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from stepfuse.actors.chat.tools.declarations import Tools
from stepfuse.actors.chat.tools.syntax import Syntax, Text, fixed_start
from stepfuse.actors.grammar.markers import Marker, Stage
from stepfuse.actors.grammar.state import Stages
from stepfuse.actors.vocabulary import Vocabulary, spelt

Reasoning = Literal["no", "may", "open"]
"""Whether a reply has none, may begin with some, or begins inside it."""


class ReasoningFormat(Struct, frozen=True, omit_defaults=True):
    """Reasoning is written as `lead start ... before_end end gap`."""

    start: Text
    end: Text
    lead: str = ""
    before_end: str = ""
    gap: str = ""


class ReplyFormat(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Checkpoints store this, so that a reply is read to its end as it began."""

    reasoning: ReasoningFormat | None = None
    calls: Syntax | None = None
    content_starts: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()
    """Markers that may open content. The first opens an answer, and the others a remark."""
    content_end: str = ""
    framed: bool = False
    """Content always has one of those markers before it."""
    begun: bool = False
    """The prompt ends inside the content."""
    legacy: bool = False
    """For a checkpoint that records no format: a marker counts even when it is spelt out, a call
    can't begin inside reasoning, and arguments come in their schema's order."""


class StageBuilder:
    """Builds the ways through a reply. It keeps markers, since each may scan the vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._marker = lru_cache(maxsize=64)(
            lambda symbols, stage, follows: Marker(symbols, stage, vocabulary, follows)
        )

    def build(
        self, form: ReplyFormat, reasoning: Reasoning, tools: Tools | None, has_grammar: bool
    ) -> Stages:
        def markers(text: str, stage: Stage, follows: str = "") -> list[Marker]:
            return self._markers(text, stage, follows, form.legacy)

        must_call = bool(tools and tools.required)
        opens_calls, calls = self._call_markers(form, tools)
        answers = () if must_call else form.content_starts[: 1 if has_grammar else None]
        frames = [marker for text in answers for marker in markers(text, Stage.FRAMED_CONTENT)]
        exits = {
            # A frame in plain text could be the answer's own, unless reasoning came before it.
            Stage.START: opens_calls + [m for m in frames if form.framed or len(m.symbols) == 1],
            Stage.REOPENING: opens_calls + frames,
            Stage.CONTENT: calls,
            Stage.FRAMED_CONTENT: calls + markers(form.content_end, Stage.REOPENING),
        }
        first = Stage.START
        if form.begun and not must_call:
            first = Stage.FRAMED_CONTENT if form.framed else Stage.CONTENT
        closing, label = "", ""
        if (own := form.reasoning) and reasoning != "no":
            first = Stage.REASONING if reasoning == "open" else first
            opener, *rest = self._vocabulary.pieces(own.start)
            if isinstance(opener, int) and len(rest) == 1 and isinstance(rest[0], str):
                label = rest[0]  # as in Gemma 4's `<|channel>thought`
            for lead in dict.fromkeys(["", own.lead]):
                exits[Stage.START] += markers(lead + own.start.removesuffix(label), Stage.REASONING)
            exits[Stage.REASONING] = markers(
                own.end, Stage.AFTER_REASONING, own.gap + "".join(answers[:1])
            )
            exits[Stage.REASONING] += [] if form.legacy else calls
            exits[Stage.AFTER_REASONING] = exits[Stage.REOPENING] + markers(
                own.gap, Stage.REOPENING
            )
            closing = own.before_end + own.end + own.gap
        ways = {stage: tuple(own) for stage, own in exits.items()}
        return Stages(
            first, ways, form.framed or must_call, self._tokens(closing), self._tokens(label)
        )

    def _tokens(self, text: str) -> tuple[int, ...]:
        return tuple(self._vocabulary.tokens_of(self._vocabulary.symbols_of(text)))

    def _call_markers(
        self, form: ReplyFormat, tools: Tools | None
    ) -> tuple[list[Marker], list[Marker]]:
        """Those that may open a reply, and those that may come anywhere in free text."""
        if not (tools and (syntax := form.calls)):
            return [], []
        symbols_of = self._vocabulary.symbols_of
        starts, head = (syntax.start, *syntax.other_starts), fixed_start(syntax.head)
        if syntax.anchored and not tools.required:
            # Nothing but a tool's name tells such a call from an answer in JSON.
            lead = symbols_of(fixed_start(syntax.after_name.key))
            names = [symbols_of(syntax.head) + spelt(f.name) + lead[:2] for f in tools.functions]
            return [
                Marker(start + name, Stage.CALLS, self._vocabulary, lead[2:], kept=len(name))
                for start in map(symbols_of, starts)
                for name in names
            ], []
        follows = "" if form.legacy else head
        found = [m for s in starts for m in self._markers(s, Stage.CALLS, follows, form.legacy)]
        own_tokens = found[:1] if form.legacy else found
        return own_tokens, [] if syntax.anchored or form.framed else found

    def _markers(self, text: str, stage: Stage, follows: str, or_spelt: bool) -> list[Marker]:
        symbols_of = self._vocabulary.symbols_of
        # An opening stage may force its markers, and must never force one that is spelt out.
        ways = [symbols_of(text), *[spelt(text)] * (or_spelt and stage is not Stage.REASONING)]
        return [self._marker(way, stage, symbols_of(follows)) for way in dict.fromkeys(ways) if way]
