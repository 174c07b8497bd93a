"""Runs every example in the README and the manual, with tiny models in place of real ones."""

import ast
import inspect
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from starlette.applications import Starlette
from typer.testing import CliRunner

import stepfuse
from stepfuse.api.cli import commands as cli
from support.models import SMOL
from support.serving import metrics_of, opened, serving

ROOT = Path(__file__).parents[1]
THEIRS = "\n## Codex\n"  # from here on, a page has other programs' settings
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = [
    (path.stem, language, text)
    for path, page in PAGES.items()
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.split(THEIRS)[0])
]
SHORT = {"sampling.max_tokens": 8, "composition.fill": True}


def blocks(language):
    return [pytest.param(page, text, id=page) for page, own, text in BLOCKS if own == language]


def model_for(tiny, page):
    return tiny("modernbert" if page == "denoising" else "llama")


def settings_for(pooling, page):
    named = {"models.embed.id": pooling("bert"), "models.rerank.id": pooling("bert-scores")}
    return SHORT | (named if page == "retrieval" else {})


def test_no_example_is_left_out():
    assert {language for _, language, _ in BLOCKS} == {"", "python", "sh", "json", "toml"}


@pytest.mark.anyio
@pytest.mark.parametrize(("page", "text"), blocks("python"))
async def test_python(tiny, pooling, tmp_path, monkeypatch, page, text):
    monkeypatch.chdir(tmp_path)
    Path("stepfuse.toml").write_text(f"model.id = '{tiny()}'\nsampling.max_tokens = 8")
    text = text.replace(SMOL, str(tiny())).replace("asyncio.run(main())", "await main()")
    async with opened(tiny(), settings_for(pooling, page)) as runtime:
        names = {"stepfuse": stepfuse, "json": json, "app": Starlette(), "phrases": {}}
        names |= {"runtime": runtime, "request": stepfuse.Request(prompt="Once")}
        running = eval(compile(text, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.isawaitable(running):
            await running
        assert (await runtime.generate(names["request"])).usage.completion_tokens


@pytest.mark.parametrize(("page", "text"), blocks("json"))
def test_json(tiny, tmp_path, page, text):
    folder, settings, body = model_for(tiny, page), SHORT, json.loads(text)
    if page == "kv":
        folder = shutil.copytree(folder, tmp_path / "model")
        (folder / "kv_config.json").write_text(text)
        settings, body = SHORT | {"composition.kv.override": "config"}, {"prompt": "Once"}
    with serving(folder, settings) as server:
        assert server.http.post("/v1/completions", json=body).json()["choices"]


@pytest.mark.parametrize(("page", "text"), blocks("toml"))
def test_toml(tmp_path, page, text):
    (file := tmp_path / f"{page}.toml").write_text(text)
    assert stepfuse.Config.load(file) != stepfuse.Config()


@pytest.mark.parametrize(("page", "text"), blocks("sh"))
def test_commands(tiny, pooling, monkeypatch, page, text):
    """curl runs. Our own commands go as far as their settings, and installers are not run."""
    started = []
    monkeypatch.setattr("anyio.run", lambda _, config, *rest: started.append(config))
    monkeypatch.setattr("stepfuse.api.bench.llama_cpp.describe_build", str)  # it may be absent
    for line in re.split(r"&&|\n", text.replace("\\\n", "").strip()):
        words = shlex.split(line, comments=True)
        if words[0] == "curl":
            if not shutil.which("curl"):
                pytest.skip("needs curl")
            monkeypatch.undo()
            with serving(model_for(tiny, page), settings_for(pooling, page)) as server:
                words = [word.replace(":8000", f":{server.port}") for word in words]
                said = subprocess.run(
                    [*words, "--fail", "--noproxy", "*"], capture_output=True, check=True
                )
            assert (b'"embedding"' if page == "retrieval" else b'"choices"') in said.stdout
        elif "stepfuse" in words:  # after any launcher
            result = CliRunner().invoke(cli.app, words[words.index("stepfuse") + 1 :])
            assert (result.exit_code, bool(started.pop().model.id)) == (0, True)
        elif "just" in words:
            command = ["just", "--dry-run", *words[words.index("just") + 1 :]]
            subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
        else:
            assert words[0] in ("pip", "uv")


def test_the_agents_settings_parse_and_name_the_default_address():
    theirs = PAGES[ROOT / "docs/agents.md"].split(THEIRS)[1]
    found = dict(re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", theirs))
    address = f"http://127.0.0.1:{stepfuse.Config().server.port}"
    assert (
        tomllib.loads(found["toml"])["model_providers"]["stepfuse"]["base_url"] == f"{address}/v1"
    )
    assert (
        json.loads(found["json"])["provider"]["stepfuse"]["options"]["baseURL"] == f"{address}/v1"
    )
    assert f"ANTHROPIC_BASE_URL={address}" in shlex.split(found["sh"])


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_and_named_files_exist(path):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[path]):
        file = (path.parent / target).resolve() if target else path
        assert file.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(file, ""))
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], anchor
    for name in re.findall(r"`((?:api|actors|runtime|config|tests)/[\w/.]*)`", PAGES[path]):
        assert (ROOT / name).exists(), name


def test_every_metric_route_and_capability_is_documented(tiny):
    with serving(tiny()) as server:
        names = {
            re.sub("_(bucket|count|sum|created)$", "", key[0]) for key in metrics_of(server.http)
        }
        paths = [route.path for route in stepfuse.create_app(server.runtime).routes]
        keys = server.runtime.capabilities
    assert [key for key in keys if f"`{key}`" not in PAGES[ROOT / "docs/http.md"]] == []
    page = PAGES[ROOT / "docs/operations.md"]
    assert [
        name for name in names if f"`{name}`" not in page and not name.startswith("process")
    ] == []
    paths = [re.sub(r".*(?=/render)|\{.*|/playground/.*", "", path) for path in paths]
    assert [path for path in paths if path not in PAGES[ROOT / "docs/http.md"]] == []
