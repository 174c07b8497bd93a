"""The command line, as processes."""

import json
import re
import runpy
import signal
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import stepfuse
from stepfuse import Config
from stepfuse.api.bench import llama_cpp
from stepfuse.api.bench.launch import Site, settings_file
from support.processes import FLOAT32, STEPFUSE, served


def run(*arguments):
    return subprocess.run(
        [*STEPFUSE, *map(str, arguments)], capture_output=True, text=True, check=False
    )


def test_a_file_of_settings_can_stand_for_the_model(tmp_path):
    (file := tmp_path / "a.toml").write_text("model.id = 'org/model'")
    assert tomllib.loads(run("config", file).stdout)["model"]["id"] == "org/model"
    assert run("--version").stdout.strip() == metadata.version("stepfuse")


def test_flags_and_set_override_the_file_and_the_output_loads(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        "[server]\nport = 1\nhost = '::1'\n[composition]\nmax_rows = 2\nmixed_prefill = false\n"
    )
    done = run(
        "config",
        "org/model",
        "-c",
        file,
        "--port",
        9,
        "--preset",
        "auto",
        "--max-rows",
        3,
        "--paged-kv",
        "--set",
        "composition.paged_kv.block_size=32",
        "--set",
        "memory.kv_budget=1GiB",
    )
    config = Config.from_dict(tomllib.loads(done.stdout))
    assert (config.model.id, config.server.host, config.server.port) == ("org/model", "::1", 9)
    composition = config.composition
    assert (composition.max_rows, composition.mixed_prefill, composition.paged_kv.block_size) == (
        3,
        False,
        32,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--port", 0], "model.id is not set"),
        (["serve", "./no/such/folder", "--port", 0], "doesn't exist"),
        (["generate", "not a name", "Hi"], "is not a folder, and the hub doesn't give it"),
        (["generate", Path(__file__).parent, "Hi"], "has no config.json"),
        (["config", "-c", "absent.toml"], "can't read absent.toml"),
        (["config", "--set", "composition.max_row=2"], "did you mean max_rows?"),
        (["config", "--kv-quant", 3], "turbo"),
        (["bench", "--load", "client=2"], "the keys are clients"),
        (["bench", "--shape", "moe"], "expected one of dense, hybrid"),
    ],
)
def test_errors_are_one_line(arguments, message):
    done = run(*arguments)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_port_in_use_is_named_before_the_model_loads(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("serve", tiny(), "--port", port)
    assert done.stderr.startswith(f"stepfuse: can't listen on 127.0.0.1 port {port}")
    assert len(done.stderr.splitlines()) == 1


def test_serve_agrees_with_generate_and_ends_streams_on_an_interrupt(tiny):
    options = ["--max-tokens", 9, "--seed", 3, "--set", FLOAT32]
    generated = run("generate", tiny(), "Hi", *options).stdout
    with served(tiny()) as (process, http):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "seed": 3}
        reply = http.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"].splitlines() == generated[:-1].splitlines()
        body = {"prompt": "a", "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=body) as response:
            process.send_signal(signal.SIGINT)
            assert b"shutting down" in response.read().strip().split(b"\n")[-1]
        assert process.wait(30) == 0


@pytest.mark.parametrize(
    ("flag", "table"),
    [
        ("4", {"override": 4}),
        ("turbo", {"turbo_quant": "k8v3"}),
        ("turbo:k4v4", {"turbo_quant": "k4v4"}),
    ],
)
def test_the_kv_flag_replaces_a_files_scheme(tmp_path, flag, table):
    (tmp_path / "a.toml").write_text("[composition.kv]\nturbo_quant = 'k2v2'\n")
    flags = ["--kv-quant", flag, "--quantized-kv-start", 9, "--fused-sdpa", "--draft-model", "x/y"]
    printed = tomllib.loads(run("config", "-c", tmp_path / "a.toml", *flags).stdout)["composition"]
    assert printed["kv"] == {"override": "off", "quantized_kv_start": 9, "fused_sdpa": True} | table
    assert printed["draft"] == {"model": "x/y", "num_draft_tokens": 3, "adaptive": False}


def test_bench_runs_random_weights_of_a_shape(tiny, tmp_path):
    options = ["--shape", "small-hybrid", "--bits", 4, "--load", "prompt=4,out=3", "--rounds", 1]
    done = run("bench", tiny(), *options, "--preset", "auto", "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "figures.json").read_text())[0]["requests"][0][0] == 3


def test_bench_drives_a_server_the_embedded_runtime_and_a_peer(tiny, tmp_path):
    (other := tmp_path / "src" / "stepfuse").mkdir(parents=True)
    (other / "__init__.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        f"__path__[:] = [{str(Path(stepfuse.__file__).parent)!r}]\n"
    )
    targets = [f"http@{tmp_path}:composition.max_rows=2", "embedded", "batch-generator"]
    options = [word for target in targets for word in ("--target", target)]
    done = run(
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


def test_the_example_runs(tiny):
    script = Path(__file__).parents[3] / "examples" / "embed.py"
    done = subprocess.run(
        [sys.executable, script, tiny()], capture_output=True, text=True, check=True
    )
    assert "/llm/health: 200" in done.stdout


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
    done = run("bench", tiny(), *options, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert row["inputs_per_second"] == pytest.approx(5 * row["requests_per_second"])
    assert row["gap_max_ms"] > 0
    assert all(tokens >= 30 for tokens, *_ in row["requests"])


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
    done = run("bench", pooling("bert"), "--target", target, "--load", load, *options)
    assert done.returncode
    assert cause in done.stderr.strip().splitlines()[-1]


def test_the_retrieval_example_runs(tiny, pooling, tmp_path, capsys):
    script = Path(__file__).parents[3] / "examples" / "retrieval.py"
    tables = tomllib.loads(script.with_suffix(".toml").read_text())
    folders = {"models.embed.id": pooling("bert"), "models.rerank.id": pooling("bert-scores")}
    runpy.run_path(script)["main"](
        stepfuse.Config.from_dict(tables, folders | {"model.id": tiny()})
    )
    assert re.fullmatch(r"Note: [^\n]+\.\nAnswer: .*", capsys.readouterr().out, re.DOTALL)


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
    done = run("bench", tiny(), *targets, *options, "--rounds", 1, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    jumped, plain, *_, masked = json.loads((tmp_path / "out.json").read_text())
    assert [tokens > 0 for tokens, *_ in plain["requests"]] == [True, False, True]
    assert jumped["tokens_per_step"] > 3 * plain["tokens_per_step"]
    assert masked["requests"][0][0] == 9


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
    done = run("bench", tiny(), *options, "--fidelity", "--rounds", 1, "--json", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    plain, coded = json.loads((tmp_path / "out").read_text())
    assert (plain["kl"], plain["kv_bytes_per_token"], coded["kv_bytes_per_token"]) == (0, 2048, 320)
    assert plain["start_seconds"] * 1e3 > plain["first_token_ms"]
    assert 0.001 < coded["kl"] < 1
    assert len(list(tmp_path.glob("kv/*.kv"))) == 2


def test_each_of_a_bench_s_agents_takes_four_turns(tiny, tmp_path):
    load = "task=agents,clients=2,out=4,masked=true"
    done = run("bench", tiny(), "--load", load, "--rounds", 1, "--json", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "out").read_text())
    assert [tokens for tokens, *_ in row["requests"]] == [4] * 8
