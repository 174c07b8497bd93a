"""The command-line options that make a `Config`. Every command that loads a model takes them."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from stepfuse.api.cli.terminal import LogLevel, set_log_level
from stepfuse.config.errors import ConfigError
from stepfuse.config.loading import Config, parse_assignments

_FLAGS: dict[str, tuple[str, Any, str]] = {
    "host": ("server.host", str, "Address to listen on."),
    "port": ("server.port", int, "Port to listen on."),
    "api_key": ("server.api_keys", list[str], "A key that callers must send. Repeat for more."),
    "alias": ("model.aliases", list[str], "Another name for the model. Repeat for more."),
    "quantize": ("model.quantize", int, "Quantise the weights to 4 or 8 bits as they load."),
    "max_context": ("model.max_context", int, "Most tokens in a prompt and its reply."),
    "preset": ("composition.preset", str, "none, or auto for this device's speed-ups."),
    "max_rows": ("composition.max_rows", int, "Most rows in one forward."),
    "draft_model": ("composition.draft.model", str, "A smaller model or a head that drafts."),
    "draft_method": ("composition.draft.method", str, "auto, model, mtp, eagle3 or dflash."),
    "num_draft_tokens": ("composition.draft.num_draft_tokens", int, "Most drafts in a round."),
    "paged_kv": ("composition.paged_kv", bool, "Keep KV in pages."),
    "kv_quant": ("composition.kv", str, "off, config, 4, 8, turbo, or turbo:k8v3 and so on."),
    "quantized_kv_start": ("composition.kv.quantized_kv_start", int, "KV is plain until here."),
    "fused_sdpa": ("composition.kv.fused_sdpa", bool, "Read quantised KV a tile at a time."),
}
_METAVARS = {"api_key": "KEY", "alias": "NAME", "quantize": "BITS"}
_ONLY_SERVERS = ("host", "port", "api_key", "alias")


def configured(*, listens: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace a command's `config` parameter with options. Its `model` sets `model.id`."""
    flags = {name: flag for name, flag in _FLAGS.items() if listens or name not in _ONLY_SERVERS}
    options = {
        "config": Annotated[Path | None, Option("--config", "-c", help="A TOML file of settings.")],
        **{
            name: Annotated[kind | None, Option(help=text, metavar=_METAVARS.get(name))]
            for name, (_, kind, text) in flags.items()
        },
        "assignments": Annotated[
            list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override any setting.")
        ],
        "log_level": Annotated[
            LogLevel | None,
            Option(case_sensitive=False, metavar="LEVEL", help="debug, info, warning or error."),
        ],
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def wrapper(config: Path | None, assignments: list[str] | None, **arguments: Any) -> None:
            if level := arguments.pop("log_level"):
                set_log_level(level)
            overrides = {key: arguments.pop(name) for name, (key, *_) in flags.items()}
            if (model := arguments["model"]) and model.lower().endswith(".toml"):
                if config:
                    raise ConfigError(f"{model} and --config {config} both name a file of settings")
                config, model = Path(model), None
            overrides["model.id"] = model
            overrides = {key: value for key, value in overrides.items() if value is not None}
            if "composition.kv" in overrides:
                overrides["composition.kv"] = _kv_table(overrides["composition.kv"])
            overrides |= parse_assignments(assignments or ())
            loaded = Config.load(config, overrides) if config else Config.from_dict({}, overrides)
            command(config=loaded, **arguments)

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.name != "config"] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in options.items()
        ]
        vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def _kv_table(flag: str) -> dict[str, Any]:
    """It replaces whichever scheme a file has."""
    kind, _, bits = flag.partition(":")
    if kind == "turbo":
        return {"override": "off", "turbo_quant": bits or "k8v3"}
    if flag not in ("off", "config", "4", "8"):
        raise ConfigError(f"--kv-quant can't be {flag!r}; it takes {_FLAGS['kv_quant'][2]}")
    return {"override": int(flag) if flag in ("4", "8") else flag, "turbo_quant": None}
