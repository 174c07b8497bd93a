"""`stepfuse bench`: every load against every target, in turns, in one run."""

import logging
import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import anyio
import httpx
import msgspec
from typer import Argument, Option

from stepfuse.api.bench.launch import KINDS, Site, launch
from stepfuse.api.bench.loads import Load, arrival_for, jobs_for, parse_load
from stepfuse.api.bench.report import Figures, figures, show
from stepfuse.api.bench.targets import Timing
from stepfuse.config.loading import Config

_TARGET = f"A URL, or one of {', '.join(KINDS)}. The first two take settings: http:KEY=VALUE,..."
_LOAD = f"KEY=VALUE,... with the keys {', '.join(Load.__struct_fields__)}."


def bench(
    config: Config,
    model: Annotated[str | None, Argument(help="A model's name on the hub, or its folder.")] = None,
    target: Annotated[list[str] | None, Option(help=_TARGET)] = None,
    load: Annotated[list[str] | None, Option(help=_LOAD)] = None,
    rounds: Annotated[int, Option(min=1, help="Timed rounds, after one to warm up.")] = 3,
    json: Annotated[Path | None, Option(help="Write the figures to this file as well.")] = None,
) -> None:
    """Measure throughput and latency. Repeat --target and --load to compare."""
    loads = {text: parse_load(text) for text in load or ["clients=1,requests=4", "clients=8"]}
    logging.getLogger("stepfuse").setLevel(logging.WARNING)
    anyio.run(_run, config, target or ["embedded"], loads, rounds, json)


async def _run(
    config: Config, specs: list[str], loads: dict[str, Load], rounds: int, file: Path | None
) -> None:
    rows = max(load.clients + bool(load.arrival) for load in loads.values())
    context = 512 + max(
        max(load.arrival, load.prefix + int(load.prompt.split("-")[-1])) + load.out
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
        site = Site(config, await stack.enter_async_context(http), scratch, rows, context)
        targets = {spec: await stack.enter_async_context(launch(spec, site)) for spec in specs}
        for launched in targets.values():
            await launched.ready()
        for name, load in loads.items():
            timings: dict[str, list[list[Timing]]] = {spec: [] for spec in targets}
            # Targets take turns, so that a noisy minute costs all of them alike.
            for turn in range(rounds + 1):
                seed = f"{name} {turn} {os.getpid()}"
                jobs = jobs_for(load, seed)
                for spec, (target, *_) in targets.items():
                    timings[spec].append(
                        await target.run(jobs, load.clients, arrival_for(load, seed))
                    )
                    await anyio.sleep(0.3)  # until its threads stop spinning
            results += [figures(name, s, jobs, timings[s][1:], t.pid) for s, t in targets.items()]
            show(results[-len(targets) :])
            if file:
                file.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
