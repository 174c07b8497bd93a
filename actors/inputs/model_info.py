"""Describes the loaded model in plain values, which the event loop may read."""

from typing import Any

from stepfuse.actors.chat.format import ChatFormat
from stepfuse.actors.inputs.images import ImageProcessor
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.settings import DenoisingSettings, Whitespace
from stepfuse.runtime.engine.messages import EngineInfo


class ModelInfo(EngineInfo, frozen=True, kw_only=True):
    vocabulary: Vocabulary
    chat: ChatFormat
    defaults: dict[str, Any]
    """Sampling values for requests that leave them out."""
    whitespace: Whitespace
    image_processor: ImageProcessor | str
    """Or why the model takes no images."""
    mask_token: int | None
    """Only a model that denoises has one."""
    denoising: DenoisingSettings
