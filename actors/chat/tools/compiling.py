"""Compiles a request's tools into one grammar. Only a strict tool can get the request refused."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from stepfuse.actors.chat.tools.declarations import Function, Tools
from stepfuse.actors.chat.tools.grammar import CallGrammar, Signature
from stepfuse.actors.chat.tools.relaxing import types_alone
from stepfuse.actors.grammar.cache import CompileCache
from stepfuse.actors.grammar.compiler import Compiled, Compiler
from stepfuse.actors.grammar.sources import Grammar
from stepfuse.actors.hints import dropped
from stepfuse.config.errors import RequestError

_CACHED = 32


class Calls(NamedTuple):
    signatures: list[Signature]
    grammar: Compiled


class ToolCompiler:
    def __init__(self, grammars: Compiler, workers: anyio.CapacityLimiter) -> None:
        self._grammars, self._workers = grammars, workers
        self._cache: CompileCache[Calls] = CompileCache(_CACHED)

    async def compile(self, tools: Tools, writer: CallGrammar) -> Calls:
        functions = list(tools.functions)
        return await self._cache.get((tools, writer), lambda: self._leniently(functions, writer))

    async def _leniently(self, functions: list[Function], writer: CallGrammar) -> Calls:
        try:
            return await self._compile(functions, writer, "tools")
        except RequestError as error:
            if error.code != "grammar_limit":
                usable = [await self._usable(function, writer) for function in functions]
                if usable != functions:
                    return await self._leniently(usable, writer)
            if (loosest := list(map(_free_form, functions))) == functions:
                raise
        return await self._compile(loosest, writer, "tools")

    async def _usable(self, function: Function, writer: CallGrammar) -> Function:
        if function.strict:
            await self._compile([function], writer, function.field)
            return function
        for simpler in (function, replace(function, schema=types_alone(function.schema))):
            with suppress(RequestError):
                await self._compile([simpler], writer, function.field)
                if simpler is not function:
                    dropped("all but the types in the schema of a non-strict tool")
                return simpler
        return _free_form(function)

    async def _compile(self, functions: list[Function], writer: CallGrammar, field: str) -> Calls:
        texts = (f.schema + (f.input_grammar.text if f.input_grammar else "") for f in functions)
        self._grammars.check_size("".join(texts), field)
        signatures, text = await anyio.to_thread.run_sync(
            partial(_written, functions, writer), abandon_on_cancel=True, limiter=self._workers
        )
        return Calls(
            signatures, await self._grammars.compile(Grammar("lark", text, field), wide=True)
        )


def _written(functions: list[Function], writer: CallGrammar) -> tuple[list[Signature], str]:
    signatures = [writer.signature(function, at) for at, function in enumerate(functions)]
    return signatures, writer.whole(signatures)


def _free_form(function: Function) -> Function:
    if function.strict:
        return function
    dropped("the whole schema of a non-strict tool")
    return replace(function, schema='{"type": "object"}')
