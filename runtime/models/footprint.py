"""Works out the memory that models will take, and refuses them if the device hasn't that much."""

from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.models.fused import can_fuse
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.stored import StoredModel

WORKING_BYTES = 2**28
"""The least that is wanted beside the weights, for some KV and a forward."""


class Footprint(NamedTuple):
    name: str
    """What it is to the user, such as "the draft model"."""
    stored: int
    loaded: int
    """Once it is cast, or packed for the backend's kernels."""
    passing: int = 0
    """What loading needs for a moment beside those, while one layer exists in two forms."""

    @property
    def held(self) -> int:
        """All weights are read before the first is converted."""
        return max(self.stored, self.loaded)


def footprint(
    name: str, model: StoredModel | StoredHead, backend: Backend, stock: bool = False
) -> Footprint:
    """With `stock`, it is to run as mlx-lm's own model even if our decoder could take it."""
    fused = not stock and can_fuse(model.module)
    modules = model.module.named_modules()
    tied = not any(path.endswith("lm_head") for path, _ in modules)
    weights = model.weights()
    cast = {path: w.size * model.type_for(path, w).size for path, w in weights.items()}
    stored, loaded = sum(weight.nbytes for weight in weights.values()), sum(cast.values())
    passing = [model.passing_bytes()]
    for path, layer in modules:
        own = [key for key in _keys(path, layer) if key in weights]
        as_stored, as_cast = sum(weights[key].nbytes for key in own), sum(cast[key] for key in own)
        only_looked_up = fused and hasattr(layer, "as_linear") and not tied
        if packed := backend.packed_bytes(layer, model.dtype):
            loaded += (as_stored if only_looked_up else packed) - as_cast
            passing.append(packed)
            for key in own:
                del cast[key]
        elif fused and hasattr(layer, "as_linear"):  # looked up as stored, and cast to be the head
            loaded += as_stored + as_cast * (tied and as_cast != as_stored) - as_cast
    # The probe casts one weight at a time beside all the stored ones, and so does the last cast.
    changed = [path for path in cast if model.type_for(path, weights[path]) != weights[path].dtype]
    held = max(stored, loaded)
    passing += [max(stored + cast[path], loaded + weights[path].nbytes) - held for path in changed]
    return Footprint(name, stored, loaded, max(passing))


def peak_bytes(parts: list[Footprint]) -> int:
    """The free memory that loading them needs."""
    return sum(part.held for part in parts) + max(part.passing for part in parts) + WORKING_BYTES


def require_room(parts: list[Footprint], dtype: mx.Dtype, backend: Backend) -> None:
    free = backend.free_memory()
    if (needed := peak_bytes(parts)) <= free.size:
        return
    extra = needed - sum(part.held for part in parts)
    shares = [f"{size_text(part.held)} for {part.name}{_growth(part, dtype)}" for part in parts]
    remedies = ["use a smaller or a quantised model"]
    if dtype == mx.float32 != backend.default_dtype(False):
        remedies.append('set model.dtype = "auto"')
    raise ModelError(
        f"the model doesn't fit: it needs {size_text(needed)}, and {size_text(free.size)} is free "
        f"in {free.limit}. That is {', '.join(shares)} and {size_text(extra)} to work in. To serve "
        f"it, {', '.join(remedies)}, or {free.remedy}"
    )


def _keys(path: str, layer: Any) -> list[str]:
    return [f"{path}.{name}" for name in ("weight", "scales", "biases") if name in layer]


def _growth(part: Footprint, dtype: mx.Dtype) -> str:
    if part.loaded < 1.05 * part.stored:
        return ""
    name = str(dtype).rpartition(".")[2]
    return f" ({size_text(part.stored)} as stored, before it is readied for {name})"


def size_text(count: int) -> str:
    if count < 2**10:
        return f"{count} byte{'s' * (count != 1)}"
    if count < 2**20:
        return f"{count / 2**10:.4g} KiB"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.4g} MiB"
