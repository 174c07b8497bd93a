"""`stepfuse bench`: every load against every target, in turns, in one run."""

import os
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import anyio
import httpx
import msgspec
from msgspec.structs import replace
from typer import Argument, Option

from stepfuse.actors.models.files import locate_model
from stepfuse.api.bench import llama_cpp
from stepfuse.api.bench.fidelity import divergence, measured
from stepfuse.api.bench.launch import KINDS, Site, launch, parse_target, settings_file
from stepfuse.api.bench.loads import Job, Load, arrival_for, background_job, jobs_for, parse_load
from stepfuse.api.bench.report import Figures, cpu_seconds, figures, resident_mb, show
from stepfuse.api.bench.shapes import SHAPES
from stepfuse.api.bench.targets import Clients, Target, Timing
from stepfuse.config.errors import ConfigError, StepfuseError
from stepfuse.config.loading import Config, as_tables

_TARGET = (
    f"A URL, or one of {', '.join(KINDS)}. The first four take settings: http:KEY=VALUE,... "
    "http@FOLDER runs another checkout of stepfuse, and sentence-transformers@PYTHON another "
    "environment's Python."
)
_SHAPE = f"Run random weights of a real shape, with the model's tokenizer: {', '.join(SHAPES)}."
_HEADS = ("mtp", "eagle3", "dflash")
_HEAD = f"Draft with a head of a real size and random weights: {', '.join(_HEADS)}."
_LOAD = f"KEY=VALUE,... with the keys {', '.join(Load.__struct_fields__)}."


def bench(
    config: Config,
    model: Annotated[str | None, Argument(help="A model's name on the hub, or its folder.")] = None,
    target: Annotated[list[str] | None, Option(help=_TARGET)] = None,
    load: Annotated[list[str] | None, Option(help=_LOAD)] = None,
    rounds: Annotated[int, Option(min=1, help="Timed rounds, after a warm-up.")] = 3,
    json: Annotated[Path | None, Option(help="Write the figures to this file as well.")] = None,
    fidelity: Annotated[
        bool, Option("--fidelity", help="Compare KV schemes by KL and size.")
    ] = False,
    shape: Annotated[str | None, Option(help=_SHAPE)] = None,
    bits: Annotated[int, Option(help="The size of a shape's weights: 4, 8 or 16.")] = 16,
    head: Annotated[str | None, Option(help=_HEAD)] = None,
) -> None:
    """Measure throughput and latency. Repeat --target and --load to compare."""
    loads = {text: parse_load(text) for text in load or ["clients=1,requests=4", "clients=8"]}
    if shape is not None and shape not in SHAPES:
        raise ConfigError(f"--shape {shape}: expected one of {', '.join(SHAPES)}")
    if bits not in ((4, 8, 16) if shape else (16,)):
        raise ConfigError(f"--bits {bits}: expected 4, 8 or 16, together with --shape")
    if head not in (None, *_HEADS):
        raise ConfigError(f"--head {head}: expected one of {', '.join(_HEADS)}")
    if "llama.cpp" in (target or ()):
        print(llama_cpp.describe_build())
    anyio.run(
        _run, config, target or ["embedded"], loads, rounds, json, fidelity, shape, bits, head
    )


async def _run(
    config: Config,
    specs: list[str],
    loads: dict[str, Load],
    rounds: int,
    file: Path | None,
    fidelity: bool,
    shape: str | None,
    bits: int,
    head: str | None,
) -> None:
    rows = max(load.clients + bool(load.arrival) for load in loads.values())
    context = 768 + max(
        max(load.arrival, load.prefix + int(load.prompt.split("-")[-1]))
        + load.out
        + 2048 * (load.task == "agents")
        for load in loads.values()
    )
    key = os.environ.get("STEPFUSE_BENCH_API_KEY")
    http = httpx.AsyncClient(
        headers={"authorization": f"Bearer {key}"} if key else None,
        timeout=600,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )
    results: list[Figures] = []
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if shape:
            config = await _with_random_model(config, scratch / shape, shape, bits)
        if head:
            config = await _with_random_head(config, scratch / "head", head)
        site = Site(config, await stack.enter_async_context(http), scratch, rows, context)
        schemes = await anyio.to_thread.run_sync(_schemes, specs, site) if fidelity else {}
        running = {spec: await stack.enter_async_context(AsyncExitStack()) for spec in specs}
        targets = {
            spec: await own.enter_async_context(launch(spec, site)) for spec, own in running.items()
        }
        for launched in targets.values():
            await launched.ready()
        for launched in targets.values():
            launched.set_aside(True)
        for name, load in loads.items():
            timings: dict[str, list[list[Timing]]] = {spec: [] for spec in targets}
            # Targets take turns, so that a noisy minute costs all of them alike.
            for turn in range(rounds + 1):
                seed = f"{name} {turn} {os.getpid()}"
                jobs = jobs_for(load, seed, list(config.adapters))[: None if turn else load.clients]
                for spec, own in running.items():
                    if restarts := bool(turn and load.restart):
                        await own.aclose()
                        targets[spec] = await own.enter_async_context(launch(spec, site))
                        await targets[spec].ready()
                    targets[spec].set_aside(False)
                    used = cpu_seconds(targets[spec].pid)
                    timed = await _round(targets[spec].target, load, jobs, seed)
                    timed[0].cpu_seconds = cpu_seconds(targets[spec].pid) - used
                    timed[0].launched = targets[spec].launched if restarts else None
                    timings[spec].append(timed)
                    targets[spec].set_aside(True)
                    await anyio.sleep(load.pause)
                    timed[0].resident_mb = resident_mb(targets[spec].pid)
            results += [
                replace(
                    figures(name, spec, jobs, timings[spec][1:], each.pid), **schemes.get(spec, {})
                )
                for spec, each in targets.items()
            ]
            show(results[-len(targets) :])
            if file:
                file.write_bytes(msgspec.json.format(msgspec.json.encode(results)))


async def _round(target: Target, load: Load, jobs: list[Job], seed: str) -> list[Timing]:
    if not load.background:
        return await target.run(jobs, load.clients, arrival_for(load, seed))
    if load.arrival or not isinstance(target, Clients):
        raise ConfigError("a load with background needs targets that stream, and no arrival")
    return await target.run_beside(background_job(), jobs, load.clients)


async def _with_random_model(config: Config, folder: Path, shape: str, bits: int) -> Config:
    """Another process writes it, so that this one holds none of the device's memory."""
    tokenizer = locate_model(config.model.id, revision=config.model.revision)
    problem = f"--shape {shape} couldn't be written with that tokenizer"
    await _write("random_model", [folder, tokenizer, bits, shape], problem)
    tables = as_tables(config)
    tables["model"].pop("revision", None)
    return Config.from_dict(tables, {"model.id": str(folder)})


async def _with_random_head(config: Config, folder: Path, method: str) -> Config:
    model = locate_model(config.model.id, revision=config.model.revision)
    problem = f"--head {method} couldn't be written for that model"
    await _write("random_head", [folder, model, method], problem)
    return Config.from_dict(as_tables(config), {"composition.draft.model": str(folder)})


async def _write(module: str, arguments: list[object], problem: str) -> None:
    command = [sys.executable, "-m", f"stepfuse.api.bench.{module}", *map(str, arguments)]
    done = await anyio.run_process(command, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StepfuseError(f"{problem}: {reason}")


def _schemes(specs: list[str], site: Site) -> dict[str, dict[str, float]]:
    """Each target's KL from the first, and its KV bytes a token."""
    if other := next((spec for spec in specs if spec.partition(":")[0] not in KINDS[:3]), None):
        raise ConfigError(f"--fidelity needs stepfuse's own targets, and not {other}")
    schemes, reference = {}, None
    for spec in specs:
        logprobs, size = measured(settings_file(parse_target(spec, site)[1], site))
        reference = logprobs if reference is None else reference
        schemes[spec] = {"kl": divergence(reference, logprobs), "kv_bytes_per_token": size}
    return schemes
