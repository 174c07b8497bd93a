"""What is said of a grammar that is accepted, but is unlikely to be what was meant."""

import json

import pytest

from stepfuse.actors.grammar.sources import normalise
from stepfuse.actors.hints import warn_once


@pytest.mark.parametrize(
    ("schema", "advice"),
    [
        ({"name": "secret", "description": "", "schema": {"type": "object"}}, 'its "schema"'),
        ({"name": "secret", "parameters": {"type": "object"}}, 'its "parameters"'),
        ({"secret": "string"}, '"properties"'),
        ({"title": "string", "secret": {"type": "integer"}}, '"properties"'),
        ({}, None),
        ({"description": "anything"}, None),
        ({"enum": [1], "secret": "string"}, None),
    ],
    ids=str,
)
def test_a_dict_that_constrains_nothing_is_kept_and_warns_once(caplog, schema, advice):
    warn_once.cache_clear()
    for _ in range(2):
        assert json.loads(normalise(schema)[0].text) == schema
    assert [advice in line for line in caplog.messages] == ([True] if advice else [])
    assert "secret" not in caplog.text
