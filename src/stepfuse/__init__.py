"""An async, actor-based runtime that serves language models on MLX.

The names below are the public API. Everything in the subpackages may change.
"""

from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Choice, Delta, Done, Request, Result, TokenLogprob, ToolCall, Usage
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
    "Result",
    "Runtime",
    "StepfuseError",
    "TokenLogprob",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "create_app",
]
