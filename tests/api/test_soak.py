import pytest

from support.soak import soaked


@pytest.mark.slow
def test_a_short_soak_finds_no_leak_until_one_is_planted(tmp_path):
    options = {"seconds": 3, "clients": 24, "timeout": 1, "shares": (0.5, 0.5), "idle": 2}
    with soaked(tmp_path, **options) as (tally, check_for_leaks, call):
        assert tally["streamed", 200] > 0
        check_for_leaks(48)
        call("plant_a_leak")
        with pytest.raises(AssertionError, match="a leak"):
            check_for_leaks(48)
