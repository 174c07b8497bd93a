"""Each route's largest inputs, beside a live stream. Work is counted in calls, and not timed."""

import pytest

from support.heavy import SETTINGS, beside_a_stream, retrieval_settings, write_small_model
from support.heavy_requests import CASES
from support.probed import probed

# A call takes under a microsecond, so this is a few tenths of a second at most.
MOST_CALLS = 400_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_small_model(tmp_path_factory.mktemp("small"))
    retrieval = retrieval_settings(tmp_path_factory.mktemp("retrieval"))
    with probed(model, *SETTINGS, *retrieval) as (process, http, call):
        call("count_calls")
        yield process, http, call


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.slow])
def test_no_request_holds_up_a_stream_or_takes_much_memory(server, name):
    process, http, call = server
    call("most_calls")
    effect = beside_a_stream(CASES[name], process, http)
    calls = call("most_calls")
    assert 0 < calls["loop"] < MOST_CALLS
    assert 0 < calls["engine"] < MOST_CALLS
    assert effect.growth < 200
