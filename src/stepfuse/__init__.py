"""An async, actor-based runtime that serves language models on MLX.

The names below are the public API. Everything in the subpackages may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepfuse.actors.supervisor import Runtime
    from stepfuse.actors.sync import SyncRuntime
    from stepfuse.actors.types import (
        Choice,
        Delta,
        Done,
        Request,
        RerankResult,
        Result,
        TokenLogprob,
        ToolCall,
        Usage,
    )
    from stepfuse.api.app import create_app
    from stepfuse.config.errors import (
        ConfigError,
        GenerationError,
        ModelError,
        OverloadedError,
        RequestError,
        StepfuseError,
        UnavailableError,
    )
    from stepfuse.config.loading import Config

__all__ = [
    "Choice",
    "Config",
    "ConfigError",
    "Delta",
    "Done",
    "GenerationError",
    "ModelError",
    "OverloadedError",
    "Request",
    "RequestError",
    "RerankResult",
    "Result",
    "Runtime",
    "StepfuseError",
    "SyncRuntime",
    "TokenLogprob",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "create_app",
]

# These are imported when a name is first used, so that the command handles Ctrl-C from its start.
_HOMES = (
    "actors.supervisor",
    "actors.sync",
    "actors.types",
    "api.app",
    "config.errors",
    "config.loading",
)
_SUBPACKAGES = ("actors", "api", "config", "runtime")

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in (*__all__, *_SUBPACKAGES):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for home in _HOMES:
            module = import_module(f"{__name__}.{home}")
            for each, value in vars(module).items():
                if each in __all__ and value.__module__ == module.__name__:
                    globals()[each] = value
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
