"""`stepfuse bench` on tiny models: what it sends and reports, and never how fast."""

import json
import tomllib
from functools import partial
from pathlib import Path

import psutil
import pytest

import stepfuse
from stepfuse.api.bench import llama_cpp, random_head
from stepfuse.api.bench.floor import round_bytes, step_bytes, timings
from stepfuse.api.bench.launch import Site, settings_file
from stepfuse.api.bench.loads import jobs_for, parse_load
from support.engines import driving, needs_cpu
from support.heads import CASES
from support.processes import FLOAT32, run_command
from support.serving import wait_until


def test_bench_runs_random_weights_of_a_shape(tiny, tmp_path):
    options = ["--shape", "small-hybrid", "--bits", 4, "--load", "prompt=4,out=3", "--rounds", 1]
    done = run_command(
        "bench", tiny(), *options, "--preset", "auto", "--json", tmp_path / "figures.json"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "figures.json").read_text())[0]["requests"][0][0] == 3


@needs_cpu
@pytest.mark.slow
def test_bench_shards_the_peer_and_leaves_no_rank_behind(tiny, tmp_path):
    folder = tiny(seed=21)  # no other test's processes name this one
    target = "mlx-lm:distributed.local_ranks=2,distributed.mode=tensor"
    options = ["--target", target, "--load", "prompt=4,out=3", "--rounds", 1]
    done = run_command("bench", folder, *options, "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "figures.json").read_text())[0]["requests"][0][0] == 3
    running = partial(psutil.process_iter, ["cmdline"], ad_value=[])
    wait_until(lambda: not any(str(folder) in (each.info["cmdline"] or []) for each in running()))


def test_bench_drives_a_server_the_embedded_runtime_and_a_peer(tiny, tmp_path):
    (other := tmp_path / "src" / "stepfuse").mkdir(parents=True)
    (other / "__init__.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        f"__path__[:] = [{str(Path(stepfuse.__file__).parent)!r}]\n"
    )
    targets = [f"http@{tmp_path}:composition.max_rows=2", "embedded", "batch-generator"]
    options = [word for target in targets for word in ("--target", target)]
    done = run_command(
        "bench",
        tiny(),
        *options,
        "--load",
        "clients=3,requests=5,prompt=4-9,out=12",
        "--rounds",
        1,
        "--json",
        tmp_path / "out.json",
    )
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["target"] for row in rows] == targets
    assert [row["tokens_per_step"] for row in rows] == [1, 1, None]
    assert (tmp_path / "ran").exists(), "the server should come from the other checkout"
    assert rows[0]["cpu_us_per_token"] > 0
    assert (
        len({round(row["prompt_tokens_per_second"] / row["tokens_per_second"], 6) for row in rows})
        == 1
    )


@pytest.mark.parametrize(
    ("reported", "named", "fair"),
    [("SSE3 = 1 | AVX2 = 1 | AMX = 0 |", "SSE3, AVX2", True), ("OPENMP = 1 |", "OPENMP", False)],
)
def test_bench_names_the_peers_instruction_sets(tmp_path, monkeypatch, reported, named, fair):
    line = f"system_info: n_threads = 1 (n_threads_batch = 1) / 2 | CPU : {reported}"
    (script := tmp_path / "llama-server").write_text(f"#!/bin/sh\necho '{line}' >&2\nexit 1")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    first, *warning = llama_cpp.describe_build().splitlines()
    assert (first, not warning) == (f"llama.cpp's instruction sets: {named}", fair)


def test_bench_gives_a_server_only_the_settings_that_were_changed(tmp_path):
    tables = {"model": {"id": "a/b"}, "memory": {"prefix_cache": False}}
    config = stepfuse.Config.from_dict(tables)
    site = Site(config, None, tmp_path, 1, 1)
    assert tomllib.loads(settings_file(config, site).read_text()) == tables
    more = {"composition.preset": "auto", "composition.echo": False, "models.e.id": "c/d"}
    config = stepfuse.Config.from_dict(tables, more | {"models.e.composition.preset": "none"})
    assert stepfuse.Config.load(settings_file(config, site)) == config


def test_bench_embeds_beside_a_stream(tiny, pooling, tmp_path):
    load = "task=embed,model=e,requests=2,inputs=5,prompt=4-9,background=true"
    options = ["--load", load, "--set", f"models.e.id={pooling('bert')}", "--rounds", 1]
    done = run_command("bench", tiny(), *options, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert row["inputs_per_second"] == pytest.approx(5 * row["requests_per_second"])
    assert row["gap_max_ms"] > 0
    assert all(tokens >= 30 for tokens, *_ in row["requests"])


@needs_cpu
@pytest.mark.slow
def test_bench_shows_that_an_idle_model_s_memory_returns(tiny, tmp_path):
    large = tiny(intermediate_size=32768)
    size = (large / "model.safetensors").stat().st_size / 2**20
    targets = ["--target", "http", "--target", "http:models.b.idle_seconds=0.05"]
    options = ["--set", f"models.b.id={large}", "--load", "model=b,prompt=2,out=2,pause=0.5"]
    done = run_command(
        "bench", tiny(), *targets, *options, "--rounds", 3, "--json", tmp_path / "out.json"
    )
    assert done.returncode == 0, done.stderr
    kept, gone = (row["resident_mb"] for row in json.loads((tmp_path / "out.json").read_text()))
    assert len(kept) == len(gone) == 3
    assert min(kept) - min(gone) > size / 2


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("sentence-transformers:batch_size=many", [], "int() with base 10: 'many'"),
        ("sentence-transformers@absent/python", [], "absent/python is not a program"),
        ("sentence-transformers", ["--quantize", 8], "can't honour model.quantize"),
    ],
)
def test_bench_ends_with_the_reason_that_a_peer_cannot_run(pooling, target, options, cause):
    load = "task=embed,inputs=500,prompt=30"  # more than a pipe holds
    done = run_command("bench", pooling("bert"), "--target", target, "--load", load, *options)
    assert done.returncode
    assert cause in done.stderr.strip().splitlines()[-1]


def test_bench_runs_chat_tasks_and_skips_refused_schemas(tiny, tmp_path):
    schemas = [{"const": "all of it is forced"}, {"not": {}}, {"enum": ["a long yes", "a long no"]}]
    (tmp_path / "schemas").write_text("\n".join(json.dumps({"schema": each}) for each in schemas))
    targets = ["--target", "http:composition.grammar_jump=true", "--target", "embedded"]
    loads = [
        f"task=schemas,file={tmp_path / 'schemas'}",
        "task=predicted-edit,out=4",
        "masked=true,out=9",
    ]
    options = [word for load in loads for word in ("--load", load)]
    done = run_command(
        "bench", tiny(), *targets, *options, "--rounds", 1, "--json", tmp_path / "out.json"
    )
    assert done.returncode == 0, done.stderr
    jumped, plain, *_, masked = json.loads((tmp_path / "out.json").read_text())
    assert [tokens > 0 for tokens, *_ in plain["requests"]] == [True, False, True]
    assert jumped["tokens_per_step"] > 3 * plain["tokens_per_step"]
    assert masked["requests"][0][0] == 9


@pytest.mark.slow
def test_bench_compares_kv_schemes_and_restarts(tiny, tmp_path):
    targets = [
        f"resumable:memory.prefix_cache_dir={tmp_path}/kv",
        "embedded:composition.kv.override=4",
    ]
    options = [
        "--target",
        targets[0],
        "--target",
        targets[1],
        "--load",
        "prefix=50,out=2,restart=true",
        f"--set={FLOAT32}",
    ]
    done = run_command(
        "bench", tiny(), *options, "--fidelity", "--rounds", 1, "--json", tmp_path / "out"
    )
    assert done.returncode == 0, done.stderr
    plain, coded = json.loads((tmp_path / "out").read_text())
    assert (plain["kl"], plain["kv_bytes_per_token"], coded["kv_bytes_per_token"]) == (0, 2048, 320)
    assert plain["start_seconds"] * 1e3 > plain["first_token_ms"]
    assert 0.001 < coded["kl"] < 1
    assert len(list(tmp_path.glob("kv/*.kv"))) == 2


def test_each_of_a_bench_s_agents_takes_four_turns(tiny, tmp_path):
    load = "task=agents,clients=2,out=4,masked=true"
    done = run_command("bench", tiny(), "--load", load, "--rounds", 1, "--json", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "out").read_text())
    assert [tokens for tokens, *_ in row["requests"]] == [4] * 8


@pytest.mark.slow
def test_requests_that_come_at_a_rate_wait_for_their_time(tiny, tmp_path):
    load, file = "clients=6,prompt=4,out=2,rate=8", tmp_path / "out.json"
    options = ["--target", "embedded", "--target", "batch-generator", "--rounds", 1, "--json", file]
    done = run_command("bench", tiny(), "--load", load, *options)
    assert done.returncode == 0, done.stderr
    first, *_, last = (job.due for job in jobs_for(parse_load(load), "any"))
    assert last - first > 0.3
    for row in json.loads(file.read_text()):
        assert 6 / row["requests_per_second"] > last - first


def test_the_floor_counts_the_bytes_that_a_step_must_read(tiny):
    attention, norms, head = 64 * 64 * (4 + 2 + 2 + 4), 2 * 64, 500 * 64 + 64
    dense = step_bytes(tiny())
    assert dense([]) == 4 * (2 * (attention + norms + 3 * 64 * 128) + head)
    assert dense([10, 20]) - dense([]) == 4 * 30 * 2 * (2 * 2 * 64)
    windows = step_bytes(tiny("gemma3"))
    assert windows([100]) - windows([]) == 4 * (100 + 12 + 12) * (2 * 2 * 64)
    experts, all_experts = step_bytes(tiny("experts")), 4 * 2 * 8 * 3 * 64 * 32
    assert experts([0]) - experts([]) == all_experts / 4
    assert experts([0] * 200) - experts([]) == pytest.approx(all_experts)
    jobs = [{"prompt": " a b", "max_tokens": 2}] * 3
    ends = [each["ended"] for each in timings(dense, 1, 2, jobs)]
    pair = dense([2, 2]) + dense([3, 3])
    assert ends == [pair, pair, pair + dense([2]) + dense([3])]


def test_the_floor_of_a_round_counts_the_drafters_forwards(tiny, headed):
    def added(name, drafts):
        pair, method = headed(name), CASES[name].method
        return round_bytes(pair.model, pair.head, method, drafts)([0]) - step_bytes(pair.model)([0])

    layer, output_head = 2 * 128 * 64 + 2 * 64 * 64 + 3 * 96 * 64 + 2 * 64, 500 * 64
    eagle = layer + 256 * 64 + 2 * 64 + 300 * 64 + 2 * 300
    assert added("eagle3", 0) == 4 * (3 * 64 * 64 + 3 * eagle)
    assert added("dflash", 0) == 4 * (2 * 64 * 64 + 2 * (layer + 128) + 2 * 64 + output_head)
    assert added("qwen3.5", 2) == 2 * added("qwen3.5", 1) > 8 * output_head
    assert round_bytes(tiny(), tiny(), "auto", 2)([9]) == 3 * step_bytes(tiny())([9])


def test_the_floor_counts_the_models_kv_that_an_assistant_reads(headed):
    pair = headed("assistant")
    whole, verify = round_bytes(pair.model, pair.head, "auto", 3), step_bytes(pair.model)
    for_kv = whole([100]) - whole([0]) - (verify([100]) - verify([0]))
    in_window, in_full = 12 * (2 * 2 * 64), 100 * (2 * 2 * 128)
    assert for_kv == 3 * 4 * (in_window + in_full)


@pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash"])
def test_a_random_head_fits_its_model(tiny, tmp_path, head):
    model = tiny("hybrid", num_hidden_layers=8)
    random_head.write(tmp_path, model, head)
    with driving(model, {"composition.draft.model": tmp_path}) as driver:
        assert driver.info.composition.draft.method == head


def test_bench_reports_the_accepted_length(tiny, tmp_path):
    options = ["--head", "mtp", "--load", "prompt=4,out=9", "--rounds", 1]
    drafter = f"embedded:composition.draft.model={tiny('hybrid')}"
    targets = ["--target", "embedded", "--target", drafter, "--json", tmp_path / "figures.json"]
    done = run_command("bench", tiny("hybrid"), *options, *targets)
    assert "accepted length" in done.stdout, done.stderr
    useless, itself = json.loads((tmp_path / "figures.json").read_text())
    assert (useless["accepted_length"], useless["acceptance"]) == (1, 0)
    assert (itself["accepted_length"], itself["acceptance"]) == (3, 1)
