"""The `stepfuse` command."""

import os
import sys
from importlib import metadata
from typing import Annotated

import anyio
import tomli_w
import typer
from typer import Argument, Option

from stepfuse.actors.models.startup import composition_for, drafts_with_head, follow_unless_first
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Delta, Request
from stepfuse.api import server, signals
from stepfuse.api.bench.command import bench
from stepfuse.api.cli.options import configured
from stepfuse.api.cli.terminal import hide_info_unless_asked, reporting
from stepfuse.config.errors import RanksLost, StepfuseError
from stepfuse.config.loading import Config, as_tables

app = typer.Typer(
    help="Serve language models on MLX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_MODEL = Argument(help="A model's name on the hub, its folder, or a .toml file of settings.")


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("stepfuse"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
@configured(listens=True)
def serve(config: Config, model: Annotated[str | None, _MODEL] = None) -> None:
    """Serve models over HTTP."""
    follow_unless_first(config)
    anyio.run(server.serve, config)


@app.command()
@configured(listens=False)
def generate(
    config: Config,
    model: Annotated[str, _MODEL],
    prompt: Annotated[str, Argument(help="A chat message, or - to read standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_tokens: Annotated[int | None, Option(min=0, help="Most tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Print one reply as it is generated."""
    follow_unless_first(config)
    text = sys.stdin.read() if prompt == "-" else prompt

    async def print_reply(runtime: Runtime) -> None:
        async with runtime.using(None, "generation") as loaded:
            chat = loaded.generation.chat.present and not raw
        request = Request(
            prompt=None if chat else text,
            messages=[{"role": "user", "content": text}] if chat else None,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
        )
        async with runtime.stream(request) as events:
            async for event in events:
                if isinstance(event, Delta):
                    print(event.reasoning, end="", file=sys.stderr, flush=True)
                    print(event.text, end="\n" if event.finish_reason else "", flush=True)

    async def run() -> list[int]:
        async with server.opened(config) as runtime:
            hide_info_unless_asked()
            with anyio.CancelScope() as scope, signals.first_calls(scope.cancel) as received:
                await print_reply(runtime)
        return received

    if received := anyio.run(run):
        print()
        raise typer.Exit(signals.status_for(received[0]))


@app.command("config")
@configured(listens=True)
def show_config(config: Config, model: Annotated[str | None, _MODEL] = None) -> None:
    """Print the settings in force on this device, as TOML."""
    tables = as_tables(config)
    tables["composition"] = {"draft": False, "paged_kv": False} | as_tables(composition_for(config))
    draft = config.composition.draft
    if draft is None and config.composition.preset == "auto":
        del tables["composition"]["draft"]
        print("# A checkpoint's own MTP head drafts, unless composition.draft is false.")
    elif draft and drafts_with_head(config):  # whose defaults are known only once it is loaded
        tables["composition"]["draft"] = as_tables(config.composition)["draft"]
    elif draft and not getattr(draft, "method", None):
        print("# composition.draft is as for a draft model. A head brings defaults of its own.")
    if not config.models:
        del tables["models"]
    elif not config.model.id:  # a table for a default model that isn't there would be refused
        tables["composition"] = as_tables(config.composition)
    if tables["server"].pop("api_keys"):
        print("# server.api_keys is set, and left out here.")
    print(tomli_w.dumps(tables), end="")


app.command()(configured(listens=False)(bench))


def main() -> None:
    signals.exit_at_once()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with reporting():
            if sys.argv[1:2] == ["bench"]:
                signals.unwind()  # it must stop the servers that it has started
                hide_info_unless_asked()
            app(prog_name="stepfuse")
    except RanksLost as error:
        print(f"stepfuse: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # MLX's own clean-up may wait for a peer
    except StepfuseError as error:
        sys.exit(f"stepfuse: {error}")
