"""Requests share prefixes and compiled grammars only where they may, and where those are equal."""

import json
import shutil

import anyio
import numpy as np
import pytest

from stepfuse import Request
from stepfuse.actors.chat.tools.compiling import ToolCompiler
from stepfuse.actors.chat.tools.declarations import declared
from stepfuse.actors.chat.tools.families import HERMES
from stepfuse.actors.chat.tools.grammar import CallGrammar
from stepfuse.actors.grammar.compiler import Compiler
from stepfuse.actors.grammar.matcher import Matcher
from stepfuse.actors.grammar.sources import Grammar
from stepfuse.actors.retrieval.requests import EmbedRequest
from stepfuse.actors.types import Caller
from stepfuse.config.settings import GrammarSettings
from support.dictation import ASK, Dictation
from support.models import EOS, tokens_for
from support.serving import opened

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("short_hits")]
PROMPT = tokens_for(0, 40)


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return Dictation.of_tokenizer(tiny(), frozenset({EOS})).vocabulary


async def test_without_the_prefix_cache_a_running_request_lends_nothing(tiny):
    async with (
        opened(tiny(), {"memory.prefix_cache": False}) as runtime,
        runtime.stream(Request(prompt=PROMPT, ignore_eos=True)) as running,
    ):
        await anext(running)
        result = await runtime.generate(Request(prompt=PROMPT, max_tokens=1))
    assert result.usage.cached_tokens == 0


async def test_the_shared_start_of_pooled_texts_serves_only_their_callers_scope(pooling):
    request, cached = EmbedRequest(texts=[[*PROMPT, 5], [*PROMPT, 6]]), []
    async with opened(pooling("qwen3")) as runtime:
        totals = runtime.batch.metrics.totals
        for scope in "aba":
            before = totals["cached_tokens"]
            await runtime.pool(request, Caller(scope=scope))
            cached.append(totals["cached_tokens"] - before)
    assert cached == [40, 40, 80]


async def test_a_recurrent_state_is_not_cut_back_to_the_shared_start_of_pooled_texts(
    tiny, pooling, tmp_path
):
    folder = shutil.copytree(tiny("hybrid"), tmp_path / "model")
    shutil.copytree(pooling("qwen3") / "1_Pooling", folder / "1_Pooling")
    modules = json.loads((pooling("qwen3") / "modules.json").read_bytes())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    async with opened(folder, {"composition.max_rows": 1}) as runtime:
        want = await runtime.pool(EmbedRequest(texts=[[*PROMPT, 9]]), Caller(scope="alone"))
        await runtime.embed([[*PROMPT[:-4], 5, 6, 7], [*PROMPT[:-4], 6, 7, 8]])
        np.testing.assert_allclose(await runtime.embed([[*PROMPT, 9]]), want.vectors, atol=1e-3)


async def test_each_model_compiles_a_grammar_for_its_own_vocabulary(tiny):
    async with opened(tiny(), {"models.other.id": tiny(spm=True)}) as runtime:
        for model in (None, "other"):
            request = Request(model=model, prompt=PROMPT, grammar={"const": "river"}, seed=0)
            assert json.loads((await runtime.generate(request)).text) == "river"


async def test_one_text_is_another_grammar_with_another_kind_or_whitespace(vocabulary):
    compiler, schema = Compiler(vocabulary, GrammarSettings()), '{"const": [1, 2]}'
    for grammar, whitespace, text in [
        (Grammar("json", schema), "spaced", "[1, 2]"),
        (Grammar("json", schema), "compact", "[1,2]"),
        (Grammar("json", "true"), "spaced", "null"),
        (Grammar("regex", "true"), "spaced", "true"),
    ]:
        matcher = Matcher(await compiler.compile(grammar, whitespace))
        assert matcher.accepts(list(vocabulary.encode(text)))
    assert matcher.forced_bytes() == b"true"


async def test_an_old_checkpoints_tools_keep_their_old_grammar(vocabulary):
    """There, an object that names no keys may have none."""
    function = {"name": "note", "parameters": {"type": "object"}}
    _, tools = declared(Request(messages=ASK, tools=[{"type": "function", "function": function}]))
    compiler = ToolCompiler(Compiler(vocabulary, GrammarSettings()), anyio.CapacityLimiter(1))
    call = list(vocabulary.encode('\n{"name": "note", "arguments": {"a'))
    for legacy in (False, True):
        calls = await compiler.compile(
            tools, CallGrammar(HERMES, tools.parallel, legacy, vocabulary)
        )
        assert Matcher(calls.grammar).accepts(call) != legacy
