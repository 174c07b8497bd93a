"""The prefix cache's folder."""

import random
import shutil
import stat
import threading
from pathlib import Path

import pytest

from stepfuse import ConfigError
from stepfuse.runtime.cache import disk
from support.engines import LAYOUTS, PAGED, driving, is_paged
from support.models import stock_greedy, tokens_for

PROMPT = tokens_for(0, 400)
CODED = {"override": 4, "quantized_kv_start": 50}
STORED = Path(__file__).parents[2] / "stored"


def run(folder, cache, prompt=PROMPT, **settings):
    """The tokens of one process's one request, and how many of its prompt's were cached."""
    with driving(folder, {"memory.prefix_cache_dir": cache} | settings) as driver:
        return driver.generate(prompt, 6), driver.last.cached


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", CODED), ("gemma3", {}), ("gemma3", CODED)], ids=str
)
def test_a_prefix_survives_a_restart_and_a_change_of_layout(tiny, tmp_path, kind, scheme, layout):
    settings = {"memory.prefix_cache_dir": tmp_path, "composition.kv": scheme}
    trunk = tokens_for(1, 400)
    branch = trunk[:390] + tokens_for(2, 9)
    with driving(tiny(kind), settings | layout) as driver:
        want = driver.generate(PROMPT, 6)
        assert driver.last.cached == 0
        driver.generate(trunk, 6)
        branched = driver.generate(branch, 6, scope="apart")
    with driving(tiny(kind), settings | layout) as driver:
        assert (driver.generate(PROMPT, 6), driver.last.cached) == (want, 399)
        assert (driver.generate(branch, 6), driver.last.cached) == (branched, 390)
    with driving(tiny(kind), settings | ({} if is_paged(layout) else PAGED)) as driver:
        got = driver.generate(PROMPT, 6)
        assert driver.last.cached == 399
        if not scheme:  # another layout's rounding may tip a code
            assert got == want
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.kv")} == {0o600}


def test_an_evicted_prefix_comes_back(tiny, tmp_path):
    settings = PAGED | {"memory.prefix_cache_dir": tmp_path, "memory.kv_budget": 500 * 2048}
    with driving(tiny(), settings) as driver:
        want = driver.generate(PROMPT, 6)
        driver.generate(tokens_for(1, 400), 1)
        assert (driver.generate(PROMPT, 6), driver.last.cached) == (want, 399)


def test_a_deleted_folder_is_made_again_and_takes_the_prefixes_that_it_had(tiny, tmp_path):
    want, _ = run(tiny(), folder := tmp_path / "cache" / "prefixes")
    with driving(tiny(), {"memory.prefix_cache_dir": folder}) as driver:
        assert (driver.generate(PROMPT, 6), driver.last.cached) == (want, 399)
        shutil.rmtree(folder.parent)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert run(tiny(), folder) == (want, 399)


def test_a_row_too_large_to_copy_goes_to_the_disk_and_evicts_nothing(tiny, tmp_path):
    with driving(
        tiny(), {"memory": {"prefix_cache_dir": tmp_path, "kv_budget": 700 * 2048}}
    ) as driver:
        driver.generate(tokens_for(1, 40), 1)
        want = driver.generate(PROMPT, 6)
        assert driver.stats.cached_prefixes == 1
        assert (driver.generate(PROMPT, 6), driver.last.cached) == (want, 399)


def test_other_weights_types_and_schemes_miss(tiny, tmp_path):
    run(tiny(), tmp_path / "cache")
    edited = Path(shutil.copytree(tiny(), tmp_path / "edited"))
    with (edited / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    assert run(edited, tmp_path / "cache")[1] == 0
    for other in (
        {"model.dtype": "float16", "composition.compiled_decode": False},
        {"composition.kv.override": 8},
    ):
        assert run(tiny(), tmp_path / "cache", **other)[1] == 0
    assert run(shutil.copytree(tiny(), tmp_path / "moved"), tmp_path / "cache")[1] == 399


def test_a_damaged_file_is_a_miss(tiny, tmp_path):
    want, _ = run(tiny(), tmp_path)
    draw = random.Random(0)
    for damage in ("tensor", "tokens", "header", "cut", "empty"):
        (file,) = tmp_path.glob("*.kv")
        data = bytearray(file.read_bytes())
        tokens = data.index(b"".join(token.to_bytes(4, "little") for token in PROMPT[:4]))
        at = {"tokens": tokens + 4 * 300, "header": data.index(b"reach") + 8}
        data[at.get(damage, draw.randrange(len(data) // 2, len(data)))] ^= 1
        file.write_bytes(data[: {"cut": len(data) // 2, "empty": 0}.get(damage, len(data))])
        assert run(tiny(), tmp_path) == (want, 0), damage


def test_the_size_cap_drops_the_least_recently_used(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    cap = {"memory.prefix_cache_dir_size": 2 * 450 * 2048}
    prompts = [tokens_for(seed, 400) for seed in range(3)]
    cached = [run(tiny(), tmp_path, prompts[at], **cap)[1] for at in (0, 1, 0, 2, 0, 1)]
    assert cached == [0, 0, 399, 0, 399, 0]
    assert sum(file.stat().st_size for file in tmp_path.glob("*.kv")) <= 2 * 450 * 2048
    assert (tmp_path / "notes.txt").exists()


def test_a_folder_that_cannot_be_used(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="prefix_cache_dir"):
        run(tiny(), tmp_path / "file")
    with driving(tiny(), {"memory.prefix_cache_dir": tmp_path / "gone"}) as driver:
        driver.generate(PROMPT, 1)
        (tmp_path / "gone").rmdir()
        (tmp_path / "gone").touch()
    assert "can't write a cached prefix" in caplog.text


def test_a_file_of_version_1(tiny, tmp_path):
    shutil.copy(STORED / "prefix-v1.kv", tmp_path)
    folder = tiny(num_hidden_layers=1, num_key_value_heads=1)
    assert run(folder, tmp_path, PROMPT[:40]) == (stock_greedy(folder, PROMPT[:40], 6), 39)


def test_rows_run_while_another_rows_file_is_read(tiny, tmp_path, monkeypatch):
    settings, read, gate, threads = (
        {"memory.prefix_cache_dir": tmp_path},
        disk._read,
        threading.Event(),
        [],
    )
    with driving(tiny(), settings) as driver:
        want = driver.generate(PROMPT, 1)

    def slow(path):
        threads.append(threading.current_thread())
        assert gate.wait(60)
        return read(path)

    monkeypatch.setattr(disk, "_read", slow)
    with driving(tiny(), settings) as driver:
        waiting, running = [driver.start(PROMPT) for _ in range(3)], driver.open(1)
        driver.send(running, [5], steps=5)
        assert [list(driver.tick()) for _ in range(6)] == [[running]] * 5 + [[]]
        assert driver.report.stalled
        gate.set()
        answers = driver.settle()
    assert [(list(answers[row].tokens), answers[row].cached) for row in waiting] == [
        (want, 399)
    ] * 3
    assert len(threads) == 1
    assert threading.current_thread() not in threads
