from collections import Counter

import pytest

from support.soak import MODELS, check_every_model_took_part, soaked


@pytest.mark.slow
def test_a_short_soak_finds_no_leak_until_one_is_planted(tmp_path):
    options = {"seconds": 20, "clients": 24, "timeout": 1, "shares": (0.5, 0.5), "idle": 2}
    with soaked(tmp_path, **options) as (tally, check_for_leaks, call):
        assert tally["dense", "streamed", 200] > 0
        check_for_leaks(64)
        call("plant_a_leak")
        with pytest.raises(AssertionError, match="a leak"):
            check_for_leaks(64)


def test_a_soak_fails_if_a_model_served_nothing_or_none_was_unloaded():
    tally = Counter((model, "whole", 200) for model in MODELS)
    metrics = Counter(("model_forwards_total", model) for model in MODELS)
    check_every_model_took_part(tally, 1, metrics)
    with pytest.raises(AssertionError, match="no model was unloaded"):
        check_every_model_took_part(tally, 0, metrics)
    with pytest.raises(AssertionError, match="served nothing: embedder"):
        check_every_model_took_part(
            tally, 1, Counter({**metrics, ("model_forwards_total", "embedder"): 0})
        )
    tally["hybrid", "whole", 429] = tally.pop(("hybrid", "whole", 200))
    with pytest.raises(AssertionError, match="served nothing: hybrid"):
        check_every_model_took_part(tally, 1, metrics)
