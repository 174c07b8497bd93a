"""What the event loop knows of the loaded model."""

from typing import Any, NamedTuple

from stepfuse.actors.chat.format import ChatFormat
from stepfuse.actors.inputs.images import Eyes
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.settings import DenoisingSettings, Whitespace
from stepfuse.runtime.engine.messages import Traits


class Served(NamedTuple):
    traits: Traits
    vocabulary: Vocabulary
    chat: ChatFormat
    defaults: dict[str, Any]
    """Sampling values for requests that leave them out."""
    whitespace: Whitespace
    eyes: Eyes | str
    """Or why the model takes no images."""
    mask_token: int | None
    """Only a model that denoises has one."""
    denoising: DenoisingSettings
