"""Which kinds of request a model can serve."""

from typing import NamedTuple

from stepfuse.config.errors import RequestError, loggable_refusal
from stepfuse.config.settings import ModelSettings
from stepfuse.runtime.models.files import locate_configs
from stepfuse.runtime.models.pooling_spec import Kind, pooling_spec

_DOES: dict[Kind, str] = {
    "generation": "generates text",
    "embedding": "makes embeddings",
    "rerank": "reranks documents",
}


class Abilities(NamedTuple):
    kind: Kind
    generates: bool
    """A decoder that embeds or reranks may generate as well."""

    def include(self, kind: Kind) -> bool:
        return self.generates if kind == "generation" else kind == self.kind


def read_abilities(chosen: ModelSettings) -> Abilities:
    """Reads the model's small files. Only its load shows that a decoder has no output head."""
    spec = pooling_spec(locate_configs(chosen.id, chosen.revision), chosen.id)
    return Abilities(spec.kind, not spec.is_encoder) if spec else Abilities("generation", True)


def wrong_kind(name: str, has: Kind, wanted: Kind) -> RequestError:
    problem = f"model: {name} {_DOES[has]}, and this request needs one that {_DOES[wanted]}"
    return loggable_refusal(problem, "model", "wrong_model_kind")
