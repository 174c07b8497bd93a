"""Compiles grammars for one vocabulary, off the event loop, and remembers the results."""

import json
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

import anyio
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from stepfuse.actors.grammar.cache import CompileCache
from stepfuse.actors.grammar.mask_pool import THREADS, MaskPool
from stepfuse.actors.grammar.pace import MaskPace
from stepfuse.actors.grammar.schemas import overlapping_one_of, prepared
from stepfuse.actors.grammar.sources import Grammar
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.errors import RequestError, loggable, loggable_refusal
from stepfuse.config.settings import GrammarSettings, Whitespace

_CACHED = 128
# A request waits this long at most for a cached grammar to be built once more.
_QUICK_BUILD_SECONDS = 0.1
# The defaults fail in mid-reply on an object with 500 optional properties.
_WIDE: dict[str, Any] = {"max_items_in_row": 100_000, "step_max_items": 5_000_000}


@dataclass
class Compiled:
    parsers: deque[LLMatcher]
    """At the start of the grammar. A parser's copies share its lexer, which computes one mask at a
    time. So a grammar that many rows use at once is built several times."""
    first: bytes
    """The mask there."""
    workers: anyio.CapacityLimiter
    pool: MaskPool | None
    """None on a machine with few cores."""
    most_builds: int
    builds: int = 1
    pace: MaskPace = field(default_factory=MaskPace)
    _users: WeakSet[object] = field(default_factory=WeakSet)
    _most_users: int = 0

    @property
    def wants_build(self) -> bool:
        """More rows have used it at once than it has lexers."""
        return self.builds < min(self._most_users, self.most_builds)

    def new_parser(self, user: object) -> LLMatcher:
        self._users.add(user)
        self._most_users = max(self._most_users, len(self._users))
        self.parsers.rotate()
        return self.parsers[0].deep_copy()


class Compiler:
    def __init__(self, vocabulary: Vocabulary, settings: GrammarSettings) -> None:
        self._vocabulary, self._settings = vocabulary, settings
        self._cache: CompileCache[Compiled] = CompileCache(_CACHED)
        # Our own threads: slow grammars must not use up the host application's.
        self._compilers, self._maskers = anyio.CapacityLimiter(16), anyio.CapacityLimiter(64)
        self._pool = MaskPool(THREADS, vocabulary.guidance.vocab_size) if THREADS > 1 else None

    async def compile(
        self, grammar: Grammar, whitespace: Whitespace = "spaced", wide: bool = False
    ) -> Compiled:
        """A `wide` grammar is one that we wrote from a schema, with its many alternatives."""
        key = (grammar.kind, grammar.text, whitespace, wide)
        build = partial(self._within_limits, grammar, whitespace, wide)
        compiled = await self._cache.get(key, build)
        if compiled.wants_build and self._compilers.available_tokens:
            compiled.builds += 1
            with anyio.move_on_after(_QUICK_BUILD_SECONDS), suppress(RequestError):
                compiled.parsers += (await build()).parsers
        return compiled

    def check_size(self, text: str, field: str) -> None:
        if len(text.encode(errors="replace")) > (size := self._settings.max_bytes):
            problem = f"{field}: is over {size} bytes (grammar.max_bytes)"
            raise loggable_refusal(problem, field, "grammar_limit")

    async def _within_limits(
        self, grammar: Grammar, whitespace: Whitespace, wide: bool
    ) -> Compiled:
        seconds = self._settings.compile_seconds
        async with self._compilers:
            # A thread can't be stopped, but llguidance limits its own work, so this one will end.
            with anyio.move_on_after(seconds):
                return await anyio.to_thread.run_sync(
                    self._build,
                    grammar,
                    whitespace,
                    wide or grammar.kind == "json",
                    abandon_on_cancel=True,
                    limiter=anyio.CapacityLimiter(1),
                )
        problem = f"took over {seconds:g} s to compile (grammar.compile_seconds)"
        raise loggable_refusal(f"{grammar.field}: {problem}", grammar.field, "grammar_limit")

    def _build(self, grammar: Grammar, whitespace: Whitespace, wide: bool) -> Compiled:
        began = time.thread_time()
        # The default fuel fails real schemas in mid-reply. This allows a mask about 0.3 s.
        limits = LLParserLimits(
            step_lexer_fuel=4_000_000, verbose_errors=False, **_WIDE if wide else {}
        )
        try:
            source = _source(grammar, whitespace, self._vocabulary)
            matcher = LLMatcher(self._vocabulary.guidance, source, log_level=0, limits=limits)
            trial = matcher.deep_copy()
            first = trial.compute_bitmask()
            problem = trial.get_error()
        except Exception as error:  # the GBNF reader raises the base class
            problem = str(error) or type(error).__name__
        if problem:
            schema = json.loads(grammar.text) if grammar.kind == "json" else None
            refusal = RequestError(f"{grammar.field}: {_explained(problem, schema)}", grammar.field)
            raise loggable(refusal, "the grammar can't be compiled")
        is_quick = time.thread_time() - began < _QUICK_BUILD_SECONDS / 2
        most_builds = 2 * THREADS if self._pool and is_quick else 1
        return Compiled(deque([matcher]), first, self._maskers, self._pool, most_builds)


def check_schema(schema: dict[str, Any]) -> None:
    """Raises ValueError unless llguidance can enforce all of a prepared schema."""
    if problem := LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema(json.dumps(schema))
    ):
        raise ValueError(_explained(problem, schema))


@lru_cache(maxsize=1024)
def schema_problem(text: str) -> str:
    """What llguidance has against a small schema, if anything."""
    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))
    except ValueError as error:
        return str(error)


def _explained(problem: str, schema: Any) -> str:
    problem = re.sub(r"(?m)^ *\d+ \| .*$|^ *\^$|<non-verbose/>", "", problem)  # quoted source
    # llguidance would list the special tokens under the secret names that it was given.
    problem = problem.partition("; following special tokens")[0]
    if "coerce_one_of" in problem:
        where = overlapping_one_of(schema)
        problem = f"oneOf{f' at {where}' if where else ''} has branches that may overlap"
        problem += "; use anyOf, or give each branch a required property with its own const"
    if schema is not None and "too large" in problem and "kept exact" not in problem:
        problem += '; the alternatives of anyOf, oneOf, "if" and dependencies multiply'
    return " ".join(problem.split())[:500]


def _source(grammar: Grammar, whitespace: Whitespace, vocabulary: Vocabulary) -> str:
    if grammar.kind == "regex":
        return LLMatcher.grammar_from_regex(grammar.text)
    if grammar.kind == "json":
        schema = prepared(grammar.text, whitespace)
        return LLMatcher.grammar_from_json_schema(json.dumps(schema))
    is_gbnf = "::=" in grammar.text and not is_lark_syntax(grammar.text)
    lark = gbnf_to_lark(grammar.text) if is_gbnf else grammar.text
    return LLMatcher.grammar_from_lark(vocabulary.by_id(lark))
