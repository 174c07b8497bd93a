"""Compiles grammars for one vocabulary, off the event loop, and remembers the results."""

import json
from collections import OrderedDict
from dataclasses import dataclass

import anyio
from llguidance import LLMatcher, LLParserLimits

from stepfuse.actors.grammar.sources import Grammar
from stepfuse.actors.text.vocabulary import Vocabulary
from stepfuse.config.errors import RequestError

_CACHED = 128


@dataclass
class Compiled:
    matcher: LLMatcher
    """At the start of the grammar. Rows take copies."""
    workers: anyio.CapacityLimiter
    quick_masks: int = 0
    """How many masks in a row, over all its rows, were quick enough for the event loop."""


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cache: OrderedDict[tuple[str, str], Compiled] = OrderedDict()
        # Our own threads: slow grammars must not use up the host application's.
        self._compilers, self._maskers = anyio.CapacityLimiter(16), anyio.CapacityLimiter(64)

    async def compile(self, grammar: Grammar) -> Compiled:
        key = (grammar.kind, grammar.text)
        if key not in self._cache:
            matcher = await anyio.to_thread.run_sync(
                self._build, grammar, abandon_on_cancel=True, limiter=self._compilers
            )
            self._cache.setdefault(key, Compiled(matcher, self._maskers))
            if len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        return self._cache[key]

    def _build(self, grammar: Grammar) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        try:
            matcher = LLMatcher(
                self._vocabulary.guidance, _source(grammar), log_level=0, limits=limits
            )
            matcher.deep_copy().compute_bitmask()
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise RequestError(f"{grammar.field}: {' '.join(problem.split())[:500]}", grammar.field)
        return matcher


def _source(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        return LLMatcher.grammar_from_regex(grammar.text)
    if grammar.kind == "lark":
        return LLMatcher.grammar_from_lark(grammar.text)
    schema = json.loads(grammar.text)
    if isinstance(schema, dict) and "x-guidance" in schema:
        raise ValueError("x-guidance is not supported, since it can switch enforcement off")
    return LLMatcher.grammar_from_json_schema(
        schema,
        overrides={"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    )
