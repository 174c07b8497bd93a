"""Finds the draft model or the draft head that the settings ask for, and builds its drafter."""

from collections.abc import Callable
from pathlib import Path

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition
from stepfuse.config.settings import CompositionSettings
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.engine.costs import CostModel
from stepfuse.runtime.engine.drafting.blocks import BlockDrafter
from stepfuse.runtime.engine.drafting.chains import ChainHeadDrafter, ModelDrafter, SharedKvDrafter
from stepfuse.runtime.engine.drafting.drafter import Drafter, DrafterOptions
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.models.heads.base import HeadSpec
from stepfuse.runtime.models.heads.methods import NAMES, declares_mtp, method_for
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.stored import StoredModel
from stepfuse.runtime.sampling.sampler import Sampler


class DraftChoice:
    """Which drafter a model is to have. Only a head that the preset chose may be left out."""

    def __init__(
        self,
        target: StoredModel,
        folder: Path | None,
        chosen: CompositionSettings,
        open_model: Callable[[Path], StoredModel],
    ) -> None:
        """`folder` is that of `composition.draft.model`."""
        self.model: StoredModel | None = None
        self.head: StoredHead | None = None
        self._is_optional = chosen.draft is None
        table = chosen.draft_table
        self.method = method_for(folder, table.method or "auto") if folder else "mtp"
        has_own = target.generates and declares_mtp(target.config)
        if folder and self.method == "model":
            self.model = open_model(folder)
        elif chosen.draft and not (folder or table.method == "mtp" or has_own):
            raise ConfigError(
                "composition.draft.model is not set, and this model has no MTP head of its own: "
                "name a draft model or a draft head, on the hub or in a folder"
            )
        elif chosen.draft or (self._is_optional and chosen.preset == "auto" and has_own):
            try:
                self.head = StoredHead(folder or target.folder, self.method, target)
            except ModelError as error:
                self._go_without(error)

    def refuse_head(self, reason: object) -> None:
        """Drops any head. That raises, unless the model can simply go without."""
        if self.head:
            self.head = None
            self._go_without(reason)

    def _go_without(self, reason: object) -> None:
        if not self._is_optional:
            raise ModelError(
                f"composition.draft: can't use {NAMES[self.method]}: {reason}"
            ) from None
        log.info(f"serving without this model's MTP head: {reason}")


def drafter_for(
    head: HeadSpec | None,
    runners: list[ModelRunner],
    sampler: Sampler,
    memory: KVCacheManager,
    composition: Composition,
    device: Device,
) -> Drafter:
    """`runners` are the target's and the drafter's."""
    (target, own), kind = runners, _kind_of(head)
    assert composition.draft
    options = DrafterOptions(
        chunk=device.chunk,
        row_chunk=own.row_chunk or device.chunk,
        drafts=composition.draft.num_draft_tokens,
        greedy=composition.greedy_draft,
        block=head.block if head else None,
    )
    return kind(own, target, sampler, memory, CostModel(device.token_cost), options)


def _kind_of(head: HeadSpec | None) -> type[Drafter]:
    if head is None:
        return ModelDrafter
    return BlockDrafter if head.block else SharedKvDrafter if head.shares_kv else ChainHeadDrafter
