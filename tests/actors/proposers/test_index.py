from hypothesis import given
from hypothesis import strategies as st

from stepfuse.actors.proposers.index import TokenIndex

TOKENS = st.sampled_from([-1, 0, 1, 200_000])


@given(st.lists(TOKENS, max_size=40), st.lists(TOKENS, min_size=1, max_size=4), st.integers(0, 41))
def test_an_index_finds_each_end_of_a_run_from_a_place_on_and_then_round(tokens, run, start):
    ends = [end for end in range(len(run), len(tokens) + 1) if tokens[end - len(run) : end] == run]
    ends.sort(key=lambda end: end < start)
    assert TokenIndex(tokens, (1, 2, 3, 4)).ends(run, start, 3) == ends[:3]
