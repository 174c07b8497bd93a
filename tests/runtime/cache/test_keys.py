"""What is cached under one key is never served under another that would give other KV."""

import json
import shutil

import mlx.core as mx
import pytest

from stepfuse.config.settings import RopeScaling
from stepfuse.runtime.loading.identity import answers_key
from stepfuse.runtime.models.lora import read_lora
from support.adapters import write_adapter
from support.engines import driving
from support.models import stock_greedy, tokens_for

pytestmark = pytest.mark.usefixtures("short_hits")
PROMPT = tokens_for(0, 40)
HEAD = "eagle3 with a window"


def hit(folder, settings, prompt=PROMPT, **options):
    """Returns how many of the prompt's tokens a new engine finds on the disk."""
    with driving(folder, settings) as driver:
        driver.generate(prompt, 1, **options)
        return driver.last.cached


def drafts_after(driver, prompt, **options):
    """Returns a new row's drafts, and how many tokens the drafter computed for them."""
    row, totals = driver.start(prompt, **options), driver.engine.drafter.totals
    driver.settle()
    before = totals["forward_tokens"]
    driver.draft(row, [5], 3)
    found = list(driver.settle()[row].tokens), totals["forward_tokens"] - before
    driver.close(row)
    return found


def test_a_file_serves_only_its_own_type_codecs_and_scope(tiny, tmp_path):
    folder = shutil.copytree(tiny(num_hidden_layers=1), tmp_path / "model")
    disk = {"memory.prefix_cache_dir": tmp_path / "cache", "composition.compiled_decode": False}
    for dtype in ("float32", "bfloat16", "float16"):
        assert hit(folder, disk | {"model.dtype": dtype}) == 0, dtype
    for bits, start in [(8, 0), (4, 0), (4, 20)]:
        (folder / "kv_config.json").write_text(json.dumps([{"layer_idx": 0, "bits": bits}]))
        kv = {"override": "config", "quantized_kv_start": start}
        assert hit(folder, disk | {"composition.kv": kv}) == 0, (bits, start)
    assert hit(folder, disk, scope="another") == 0
    assert hit(folder, disk) == 39


def test_changed_answers_are_still_named_by_their_weights_and_by_how_far_rope_is_scaled(tiny):
    keys = {
        answers_key(folder, RopeScaling(rope_type="yarn", factor=factor), ["quantize 4"])
        for folder in (tiny(), tiny(seed=1))
        for factor in (2, 4)
    }
    assert len(keys) == 4


def test_a_state_that_goes_straight_to_the_disk_serves_only_its_own_length(tiny, tmp_path):
    """Its last two tokens are still in the log, so the row itself could have gone back."""
    folder, disk = tiny("mamba2"), {"memory.prefix_cache_dir": tmp_path}
    proposed = stock_greedy(folder, PROMPT, 2)
    with driving(folder, disk) as driver:
        row = driver.open(len(PROMPT))
        assert driver.ask(row, PROMPT, proposed=tuple(proposed)).rejected_at == 2
        driver.engine.memory.budget.limit = 0  # no room for a copy
    for kept, cached in [(1, 39), (2, 42)]:
        assert hit(folder, disk, [*PROMPT, *proposed[:kept], 1]) == cached


def test_a_head_does_not_read_the_states_that_another_head_left_in_a_file(headed, tmp_path):
    pair = headed(HEAD)
    other = shutil.copytree(pair.head, tmp_path / "other")
    tensors = mx.load(str(pair.head / "model.safetensors"))
    tensors["fc.weight"] = -tensors["fc.weight"]
    mx.save_safetensors(str(other / "model.safetensors"), tensors, {"format": "pt"})
    found = []
    for name, writer in [("none", {}), ("another", {"composition.draft.model": other})]:
        disk = {"memory.prefix_cache_dir": tmp_path / name}
        hit(pair.model, disk | writer)
        with driving(pair.model, disk | pair.settings) as driver:
            found.append(drafts_after(driver, PROMPT))
    assert found[0] == found[1]


def test_a_heads_kv_serves_only_its_scope_and_the_same_earlier_tokens(headed, tmp_path):
    """A head has no KV for a row's first token, or for those whose file has no states."""
    pair, disk = headed(HEAD), {"memory.prefix_cache_dir": tmp_path}
    stored, tail = [tokens_for(seed, 40) for seed in (1, 2)], tokens_for(3, 20)
    stored[1][0] = stored[0][0]
    with driving(pair.model, disk) as driver:
        for prompt in stored:
            driver.generate(prompt, 1)
    with driving(pair.model, disk | pair.settings) as driver:
        whole = drafts_after(driver, PROMPT)[1]
        assert drafts_after(driver, PROMPT)[1] < whole
        assert drafts_after(driver, PROMPT, scope="another")[1] == whole
        assert drafts_after(driver, [PROMPT[0] + 1, *PROMPT[1:]])[1] == whole
        first, second = (drafts_after(driver, prompt + tail)[1] for prompt in stored)
        assert first == second < whole


def test_a_drafters_kv_is_not_stored_for_another_drafter_to_find(tiny, tmp_path):
    for drafter in (tiny(), tiny(seed=1)):
        settings = {"memory.prefix_cache_dir": tmp_path, "composition.draft.model": drafter}
        with driving(tiny(), settings) as driver:
            assert drafts_after(driver, PROMPT)[0] == stock_greedy(drafter, [*PROMPT, 5], 3)
    assert len(list(tmp_path.glob("*.kv"))) == 1


def test_an_adapter_gets_no_prefix_or_compiled_step_of_the_one_that_it_replaces(tiny, tmp_path):
    """The two have the same shapes and tensors, and differ only in their scale."""
    with driving(tiny()) as driver:
        for alpha in (8, 64):
            adapter, merged = write_adapter(
                tmp_path / str(alpha), tiny(), 0, ("v_proj",), True, alpha_pattern={"v_proj": alpha}
            )
            lora, before = read_lora("a", adapter, driver.info.adaptable), driver.stats
            driver.engine.keep_adapters([lora])
            tokens = driver.generate(PROMPT, 6, adapter=lora.hash, scope=lora.hash)
            assert (tokens, driver.last.cached) == (stock_greedy(merged, PROMPT, 6), 0)
            assert driver.stats.compiled_forwards > before.compiled_forwards
