"""Starts the servers and peers that a benchmark compares, and stops them after it."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import httpx
import msgspec
import psutil
import tomli_w
from anyio.abc import Process
from anyio.lowlevel import checkpoint
from anyio.streams.buffered import BufferedByteReceiveStream

from stepfuse.actors.models.files import locate_model
from stepfuse.actors.models.startup import composition_for
from stepfuse.actors.supervisor import Runtime
from stepfuse.api.bench import llama_cpp
from stepfuse.api.bench.loads import Job
from stepfuse.api.bench.report import processes_of
from stepfuse.api.bench.targets import Embedded, Remote, Target, Timing
from stepfuse.config.errors import ConfigError, StepfuseError
from stepfuse.config.loading import Config, as_tables, parse_assignments
from stepfuse.config.settings import DraftSettings

_EMBEDDER = "sentence-transformers"
KINDS = (
    "http",
    "resumable",
    "embedded",
    "mlx-lm",
    "mlx-lm-stock",
    "batch-generator",
    "floor",
    "llama.cpp",
    _EMBEDDER,
)
_PEER = [sys.executable, "-m", "stepfuse.api.bench.mlx_peer"]


class Site(NamedTuple):
    """What all of one benchmark's targets share."""

    config: Config
    http: httpx.AsyncClient
    scratch: Path
    rows: int
    context: int


class Launched(NamedTuple):
    target: Target
    pid: int | None = None
    ready: Callable[[], Awaitable[None]] = checkpoint
    """Waits until it has loaded. Until this is called, several can load side by side."""
    launched: float | None = None
    spins: bool = False
    """It takes cores even while it is idle, as mlx-lm's ranks do."""

    def set_aside(self, aside: bool) -> None:
        """Suspends one that spins, for the other targets' turns."""
        for process in processes_of(self.pid) if self.spins else ():
            (process.suspend if aside else process.resume)()


def parse_target(spec: str, site: Site) -> tuple[str, Config]:
    name, _, assignments = spec.partition(":")
    kind, _, checkout = name.partition("@")
    if kind == _EMBEDDER:
        return kind, site.config
    if checkout and not (kind in KINDS[:2] and _source(spec).joinpath("stepfuse").is_dir()):
        raise ConfigError(f"--target {spec}: expected http@FOLDER, with a checkout of stepfuse")
    if kind not in KINDS or (assignments and kind not in KINDS[:4]):
        raise ConfigError(f"--target {spec}: expected a URL, or one of {', '.join(KINDS)}")
    overrides = parse_assignments(filter(None, assignments.split(",")))
    return kind, Config.from_dict(as_tables(site.config), overrides)


def _source(spec: str) -> Path:
    return Path(spec.partition(":")[0].partition("@")[2], "src").expanduser().absolute()


def _environment(spec: str) -> dict[str, str] | None:
    """Has a server import another checkout's code, if the target names one."""
    if "@" not in spec.partition(":")[0] or spec.startswith(_EMBEDDER):
        return None
    paths = filter(None, [str(_source(spec)), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def settings_file(config: Config, site: Site) -> Path:
    file = site.scratch / f"{secrets.token_hex(4)}.toml"
    # With the folders' whole paths, since those in a file are relative to it.
    folders = {
        "memory.prefix_cache_dir": config.memory.prefix_cache_dir,
        "checkpoints.dir": config.checkpoints.dir,
    }
    paths = {
        key: Path(name).expanduser().absolute() for key, name in folders.items() if name is not None
    }
    tables = as_tables(Config.from_dict(as_tables(config), paths))
    file.write_text(tomli_w.dumps(_changed(tables, as_tables(Config()))))
    return file


def _changed(tables: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the defaults, since an older checkout refuses the settings that it lacks."""
    return {
        key: _changed(value, defaults.get(key) or {}) if isinstance(value, dict) else value
        for key, value in tables.items()
        if value != defaults.get(key)
    }


@asynccontextmanager
async def launch(spec: str, site: Site) -> AsyncIterator[Launched]:
    """`spec` is a URL, or `kind@FOLDER:KEY=VALUE,...` with either ending left out."""
    if "://" in spec:
        yield Launched(Remote(site.http, spec, site.config.model.id or None))
        return
    kind, config = parse_target(spec, site)
    if config.model.quantize and kind not in (*KINDS[:3], "llama.cpp"):
        remedy = "put it on stepfuse's target" if kind == _EMBEDDER else "use `mlx_lm.convert -q`"
        raise ConfigError(f"--target {kind} can't honour model.quantize: {remedy}")
    if config.distributed.split and not (kind in KINDS[:5] and config.distributed.local_ranks):
        raise ConfigError(
            f"--target {kind}: only stepfuse's and mlx-lm's servers take distributed, and only "
            "with local_ranks; give other ranks' URL as a target"
        )
    if kind == "embedded":
        async with Runtime.open(config) as runtime:
            yield Launched(Embedded(runtime))
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    log = site.scratch / f"{port}.log"
    with log.open("wb") as output:
        piped = kind in ("batch-generator", "floor", _EMBEDDER)
        command = (
            _embedder(spec, config) if kind == _EMBEDDER else _command(kind, config, port, site)
        )
        began = time.perf_counter()
        process = await anyio.open_process(
            command,
            stdout=subprocess.PIPE if piped else output,
            stderr=output,
            env=_environment(spec),
        )
    try:
        if piped:
            peer = _Piped(process, log, embeds=kind == _EMBEDDER)
            yield Launched(peer, process.pid, peer.until_loaded)
        else:
            url = f"http://127.0.0.1:{port}"
            model = "default_model" if kind.startswith("mlx-lm") else config.model.id
            ready = partial(_until_healthy, url, process, log, site.http)
            target = Remote(site.http, url, model, keyed=kind == "resumable")
            spins = kind.startswith("mlx-lm") and bool(config.distributed.split)
            yield Launched(target, process.pid, ready, began, spins)
    finally:
        with anyio.CancelScope(shield=True):
            with suppress(ProcessLookupError, psutil.NoSuchProcess), anyio.move_on_after(60):
                for each in processes_of(process.pid):
                    each.resume()
                process.terminate()  # so that a disk cache is written
                await process.wait()
            with suppress(ProcessLookupError):
                process.kill()
            await process.aclose()


def _embedder(spec: str, config: Config) -> list[str]:
    name, _, options = spec.partition(":")
    if not shutil.which(python := name.partition("@")[2] or sys.executable):
        raise ConfigError(f"--target {spec}: {python} is not a program")
    folder = locate_model(config.model.id, revision=config.model.revision)
    script = Path(__file__).with_name("embedding_peer.py")
    return [python, "-P", str(script), str(folder), options]


def _command(kind: str, config: Config, port: str, site: Site) -> list[str]:
    folder, rows = locate_model(config.model.id, revision=config.model.revision), str(site.rows)
    address = ["--host", "127.0.0.1", "--port", port]
    if kind in ("http", "resumable"):
        file = settings_file(config, site)
        return [sys.executable, "-m", "stepfuse", "serve", "--config", str(file), *address]
    if kind == "batch-generator":
        return [*_PEER, kind, str(folder)]
    if kind == "floor":
        command = [sys.executable, "-m", "stepfuse.api.bench.floor", str(folder)]
        if isinstance(table := config.composition.draft, DraftSettings):
            drafter, method = (
                (locate_model(table.model), "auto") if table.model else (folder, "mtp")
            )
            command += [str(drafter), table.method or method, str(table.num_draft_tokens or 0)]
        return command
    if kind != "llama.cpp":
        if (draft := composition_for(config).draft) and draft.model:
            address += ["--draft-model", str(locate_model(draft.model))]
            address += ["--num-draft-tokens", str(draft.num_draft_tokens)]
        ranks = config.distributed.local_ranks if config.distributed.split else 1
        address += ["--pipeline"] * (config.distributed.split == "pipeline")
        options = ["--model", str(folder), "--decode-concurrency", rows, *address]
        return [*_PEER, kind, str(ranks), str(site.scratch / f"{port}.hosts"), *options]
    server, gguf = llama_cpp.server(), site.scratch / "model.gguf"
    if not gguf.exists():
        bits = str(config.model.quantize or 0)
        subprocess.run([*_PEER, "gguf", str(folder), str(gguf), bits], check=True)
    return [server, "-m", str(gguf), "-np", rows, "-c", str(site.rows * site.context), *address]


async def _until_healthy(url: str, process: Process, log: Path, http: httpx.AsyncClient) -> None:
    while process.returncode is None:
        with suppress(httpx.TransportError):
            if (await http.get(f"{url}/health")).is_success:
                return
        await anyio.sleep(0.05)
    raise _died(log)


def _died(log: Path) -> StepfuseError:
    return StepfuseError(f"a target exited:\n{log.read_text(errors='replace')[-2000:]}")


class _Piped:
    """A peer with no server. It writes an empty line once loaded, and then timings as JSON."""

    def __init__(self, process: Process, log: Path, embeds: bool) -> None:
        assert process.stdin
        assert process.stdout
        self._input, self._output = process.stdin, BufferedByteReceiveStream(process.stdout)
        self._log, self._embeds = log, embeds

    async def until_loaded(self) -> None:
        try:
            await self._output.receive_until(b"\n", 2**20)
        except anyio.IncompleteRead:
            raise _died(self._log) from None

    async def run(self, jobs: list[Job], clients: int, arrival: Job | None) -> list[Timing]:
        if any("model" in job.fields or ("input" in job.fields) != self._embeds for job in jobs):
            raise ConfigError(
                f"{_EMBEDDER} takes task=embed alone, and no peer takes a load's model"
            )
        plain = all(job.fields.get("ignore_eos") and not job.fields["temperature"] for job in jobs)
        if arrival or not (plain or self._embeds):
            raise ConfigError("batch-generator and floor take only plain greedy loads")
        try:
            load = [clients, [job.fields for job in jobs], [job.due for job in jobs]]
            await self._input.send(msgspec.json.encode(load) + b"\n")
            line = await self._output.receive_until(b"\n", 2**30)
        except (anyio.IncompleteRead, anyio.BrokenResourceError):
            raise _died(self._log) from None
        return msgspec.json.decode(line, type=list[Timing])
