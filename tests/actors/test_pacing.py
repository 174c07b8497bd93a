"""With many rows a reader is woken less often, and still gets every delta."""

import pytest

from stepfuse import Request
from stepfuse.actors import pacing
from support.serving import opened

pytestmark = pytest.mark.anyio
WORDS = {"type": "array", "items": {"type": "integer"}, "minItems": 30}


@pytest.mark.parametrize("grammar", [None, WORDS], ids=["bursts", "single steps"])
async def test_the_first_token_and_the_end_never_wait(tiny, monkeypatch, grammar):
    request = Request(prompt="a", max_tokens=20, min_tokens=20, seed=1, grammar=grammar)
    async with opened(tiny()) as runtime:
        want = await runtime.generate(request)
        monkeypatch.setattr(pacing, "_HOLD_PER_ROW", 3600)
        monkeypatch.setattr(pacing, "_LONGEST_HOLD", 3600)
        runtime.batch._pacer._release()
        async with runtime.stream(request) as stream:
            groups = []
            while not stream.queue.closed or stream.queue.outputs:
                await stream.queue.wait()
                groups.append([token for delta in stream.waiting() for token in delta.tokens])
    assert [len(group) for group in groups if group] == [1, 19]
    assert (*groups[0], *groups[1]) == want.tokens
