"""Real schemas with valid and invalid instances: JSONSchemaBench's, read from outside."""

import json

import jsonschema
import pytest

from stepfuse import Request, RequestError
from stepfuse.actors.grammar.compiler import Compiler
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.matcher import Matcher
from stepfuse.actors.grammar.sources import json_grammar
from stepfuse.config.settings import GrammarSettings
from support.models import EOS
from support.serving import assert_same, opened, outside_data

pytestmark = pytest.mark.anyio
KEYWORDS = ("oneOf", "dependencies", "Properties", "uniqueItems", '"if"', "reference")


async def passes(compiled, vocabulary, instance):
    matcher, rest = Matcher(compiled), json.dumps(instance, ensure_ascii=False).encode()
    by_bytes = {data: token for token, data in enumerate(vocabulary.bytes)}
    while rest:
        mask = await matcher.mask()
        tokens = (by_bytes.get(rest[:size]) for size in range(vocabulary.longest_token, 0, -1))
        token = next((t for t in tokens if t is not None and allows(mask, t)), None)
        if token is None:
            return False
        matcher.advance(token)
        rest = rest[len(vocabulary.bytes[token]) :]
    return allows(await matcher.mask(), EOS)


async def test_schemas_are_enforced_or_refused_by_name(tiny):
    cases, refusals, wrong, finished = outside_data("schemas.jsonl"), [], [], 0
    settings = {"composition.grammar_jump": True, "composition.grammar_proposals": True}
    async with opened(tiny(), settings) as runtime, opened(tiny()) as plain:
        vocabulary = runtime.model_info.vocabulary
        compiler = Compiler(vocabulary, GrammarSettings())
        closers = {token: 6 for token, data in enumerate(vocabulary.bytes) if data[:1] in b'"]}'}
        for case in cases:
            try:
                compiled = await compiler.compile(json_grammar(case["schema"]))
            except RequestError as error:
                refusals.append(str(error))
                continue
            for test in case["tests"]:
                if await passes(compiled, vocabulary, test["data"]) != test["valid"]:
                    wrong.append((case["name"], test["valid"]))
            request = Request(
                prompt="a", grammar=case["schema"], seed=0, max_tokens=100, logit_bias=closers
            )
            result = await runtime.generate(request)
            assert_same(result, await plain.generate(request))
            if result.finish_reason == "stop":
                jsonschema.validate(result.parsed, case["schema"])
                finished += 1
    print(len(cases) - len(refusals), finished, *refusals, sep="\n")
    # The valid instances of these two have their keys in another order than their schemas.
    assert set(wrong) == {("Github_medium---o64891", True), ("JsonSchemaStore---tmlanguage", True)}
    assert len(cases) - len(refusals) >= 143
    assert [text for text in refusals if not any(word in text for word in KEYWORDS)] == []
    assert finished > 80
