from support.soak import soak


def test_a_short_soak(tmp_path):
    tally = soak(tmp_path, seconds=3, clients=24, timeout=1, shares=(0.5, 0.5), idle=2)
    assert tally["streamed", 200] > 0
