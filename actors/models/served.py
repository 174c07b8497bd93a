"""What the event loop keeps of one configured model, whether it is loaded or not."""

from dataclasses import dataclass, field
from typing import Any, Literal

from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.processor import InputProcessor
from stepfuse.actors.models.abilities import Abilities, wrong_kind
from stepfuse.actors.models.adapters import AdapterRegistry
from stepfuse.actors.retrieval.inputs import PoolingInputs
from stepfuse.config.models import ConfiguredModel
from stepfuse.runtime.engine.messages import EngineInfo, MemoryNeed
from stepfuse.runtime.models.pooling_spec import Kind

State = Literal["unloaded", "loading", "loaded", "unloading", "failed"]


@dataclass(frozen=True)
class LoadedModel:
    """Plain values, which stay usable after the model is unloaded."""

    name: str
    adapters: AdapterRegistry
    info: EngineInfo
    processor: InputProcessor | None
    """None unless it generates."""
    pooling: PoolingInputs | None

    @property
    def generation(self) -> ModelInfo:
        assert isinstance(self.info, ModelInfo)
        return self.info

    @property
    def inputs(self) -> InputProcessor:
        assert self.processor
        return self.processor


@dataclass(eq=False)
class ServedModel:
    config: ConfiguredModel
    adapters: AdapterRegistry
    state: State = "unloaded"
    loaded: LoadedModel | None = None
    users: int = 0
    """Requests that use it, or wait for it."""
    last_used: float = 0.0
    loads: int = 0
    abilities: Abilities | None = None
    """Known once its files have been read."""
    capabilities: dict[str, Any] = field(default_factory=dict)
    """As of its last load."""
    need: MemoryNeed = field(default_factory=MemoryNeed)
    """Known once it has found no room."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def kind(self) -> Kind | None:
        return self.abilities.kind if self.abilities else None

    @property
    def weight_bytes(self) -> int:
        return self.loaded.info.weight_bytes if self.loaded else 0

    @property
    def is_idle(self) -> bool:
        return self.loaded is not None and not self.users

    def require(self, kind: Kind) -> None:
        """Refuses a request of this kind, if the model is known not to serve it."""
        if self.abilities and not self.abilities.include(kind):
            raise wrong_kind(self.name, self.abilities.kind, kind)
