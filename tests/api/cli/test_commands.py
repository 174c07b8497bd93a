"""The command line, as processes."""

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
from support.processes import FLOAT32, run_command, served


def test_a_file_of_settings_can_stand_for_the_model(tmp_path):
    (file := tmp_path / "a.toml").write_text("model.id = 'org/model'")
    assert tomllib.loads(run_command("config", file).stdout)["model"]["id"] == "org/model"
    assert run_command("--version").stdout.strip() == metadata.version("stepfuse")


def test_flags_and_set_override_the_file_and_the_output_loads(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        "[server]\nport = 1\nhost = '::1'\n[composition]\nmax_rows = 2\nmixed_prefill = false\n"
    )
    done = run_command(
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
    done = run_command(*arguments)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_port_in_use_is_named_before_the_model_loads(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_command("serve", tiny(), "--port", port)
    assert done.stderr.startswith(f"stepfuse: can't listen on 127.0.0.1 port {port}")
    assert len(done.stderr.splitlines()) == 1


def test_serve_agrees_with_generate_and_ends_streams_on_an_interrupt(tiny):
    options = ["--max-tokens", 9, "--seed", 3, "--set", FLOAT32]
    generated = run_command("generate", tiny(), "Hi", *options).stdout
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
    printed = tomllib.loads(run_command("config", "-c", tmp_path / "a.toml", *flags).stdout)[
        "composition"
    ]
    assert printed["kv"] == {"override": "off", "quantized_kv_start": 9, "fused_sdpa": True} | table
    assert printed["draft"] == {
        "method": "auto",
        "model": "x/y",
        "num_draft_tokens": 3,
        "adaptive": False,
    }


def test_the_example_runs(tiny):
    script = Path(__file__).parents[3] / "examples" / "embed.py"
    done = subprocess.run(
        [sys.executable, script, tiny()], capture_output=True, text=True, check=True
    )
    assert "/llm/health: 200" in done.stdout


def test_the_retrieval_example_runs(tiny, pooling, tmp_path, capsys):
    script = Path(__file__).parents[3] / "examples" / "retrieval.py"
    tables = tomllib.loads(script.with_suffix(".toml").read_text())
    folders = {"models.embed.id": pooling("bert"), "models.rerank.id": pooling("bert-scores")}
    runpy.run_path(script)["main"](
        stepfuse.Config.from_dict(tables, folders | {"model.id": tiny()})
    )
    assert re.fullmatch(r"Note: [^\n]+\.\nAnswer: .*", capsys.readouterr().out, re.DOTALL)
