"""A model that can't fit is refused before a weight is read, and one that can is not."""

import gc
import json
import math
import re

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from stepfuse import ModelError
from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.memory import FreeMemory
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.models import footprint, fused_stack, reading
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.stored import StoredModel
from support.engines import ON_CPU, ON_CUDA, PORTABLE, driving
from support.sight import write_qwen

WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 2048}


@pytest.fixture
def reads(monkeypatch):
    names, read = [], reading.read
    monkeypatch.setattr(reading, "read", lambda *given: names.append(given[1]) or read(*given))
    return names


@pytest.fixture
def leave_free(monkeypatch):
    def leave(*sizes):
        answers = (
            FreeMemory(footprint.WORKING_BYTES + size, "the box", "buy more") for size in sizes
        )
        monkeypatch.setattr(type(current_backend()), "free_memory", lambda _: next(answers))

    return leave


def file_size(folder):
    return (folder / "model.safetensors").stat().st_size


def test_a_huge_model_is_refused_with_both_sizes(tiny, tmp_path, reads):
    """Its file is sparse, and takes no room on the disk."""
    config = json.loads((tiny() / "config.json").read_text())
    config |= {"hidden_size": 2**15, "intermediate_size": 2**15, "num_hidden_layers": 256}
    header, end = {}, 0
    for name, weight in tree_flatten(llama.Model(llama.ModelArgs.from_dict(config)).parameters()):
        start, end = end, end + 2 * math.prod(weight.shape)
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="doesn't fit") as refusal, driving(tmp_path):
        pass
    (tmp_path / "model.safetensors").unlink()
    needed, free = re.search(r"needs (\S+) GiB, and (\S+) GiB is free", str(refusal.value)).groups()
    assert float(needed) > end / 2**30 > float(free)
    assert reads == []


def test_the_cast_counts(tiny, leave_free, monkeypatch):
    monkeypatch.setattr(blas, "library", None)  # the CPU's kernels need no cast
    folder = tiny(stored="float16", **WIDE)
    leave_free(*[int(1.5 * file_size(folder))] * 2)
    with pytest.raises(ModelError, match=r"as stored.*float32.*buy more"), driving(folder):
        pass
    footprint.require_room(
        [
            footprint.footprint(
                "it", StoredModel(folder, "float16", backend := current_backend()), backend
            )
        ],
        mx.float16,
        backend,
    )


def test_the_draft_model_counts_and_neither_is_read(tiny, leave_free, reads):
    leave_free(*[int(1.5 * file_size(tiny()))] * 2)
    settings = {"composition.draft.model": tiny()}
    with pytest.raises(ModelError, match="for the draft model"), driving(tiny(), settings):
        pass
    assert reads == []
    with driving(tiny()):
        assert reads == ["loading weights"]


def test_loading_keeps_no_freed_weights_for_later(tiny, monkeypatch):
    kept, build = [], fused_stack._decoder_layer
    monkeypatch.setattr(type(current_backend()), "spare_bytes", 0)
    monkeypatch.setattr(
        fused_stack,
        "_decoder_layer",
        lambda *given: kept.append(mx.get_cache_memory()) or build(*given),
    )
    folder = tiny(**WIDE)
    mx.clear_cache()
    with driving(folder):
        assert kept == [0, 0]


def test_the_vision_encoder_counts(tmp_path, leave_free):
    folder = write_qwen(tmp_path, "qwen2_vl")
    leave_free(int(0.98 * file_size(folder)))
    with pytest.raises(ModelError, match="for the vision encoder"), driving(folder):
        pass


def test_a_model_that_fails_the_probe_is_freed_and_weighed_again(tiny, leave_free, monkeypatch):
    folder, held = tiny(**WIDE), []
    monkeypatch.setattr(fused_stack.Rotation, "__call__", lambda self, heads, norm: heads)
    room = iter((2**40, 0))

    def free_memory(_):
        held.append(mx.get_active_memory())
        return FreeMemory(next(room), "the box", "buy more")

    monkeypatch.setattr(type(current_backend()), "free_memory", free_memory)
    with pytest.raises(ModelError, match="doesn't fit"), driving(folder, PORTABLE):
        pass
    assert held[1] - held[0] < file_size(folder) / 10


@pytest.mark.parametrize(
    ("kind", "dtype", "form"),
    [
        ("llama", "float32", {"stored": "float16"}),
        ("qwen3", "float32", {"stored": "bfloat16"}),
        ("qwen3", "float32", {"stored": "bfloat16", "bits": 4}),
        ("qwen3", "bfloat16", {"stored": "bfloat16"}),
        ("llama", "bfloat16", {}),
        ("gemma2", "float32", {"stored": "bfloat16"}),
        ("gemma2", "float32", {"stored": "float16", "bits": 4}),
        ("granite experts", "float32", {"stored": "bfloat16"}),
        ("gemma2", "bfloat16", {"stored": "bfloat16", "bits": 4}),
    ],
    ids=str,
)
@pytest.mark.skipif(ON_CUDA, reason="each variant costs a GPU many seconds of compiling")
def test_the_estimate_is_what_the_loaded_model_takes(tiny, kind, dtype, form):
    folder, backend = tiny(kind, **WIDE, **form), current_backend()
    gc.collect()
    mx.clear_cache()  # or it might be given larger buffers than it asks for
    before, source = mx.get_active_memory(), StoredModel(folder, dtype, backend)
    estimate = footprint.footprint("it", source, backend)
    network = Model(source).network(backend)
    del source
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() - before == pytest.approx(estimate.loaded, rel=0.1), network
    if ON_CPU and dtype == "float32":
        assert estimate.loaded < 1.05 * file_size(folder), "no weight is widened, or held twice"


def test_a_size_is_given_in_a_unit_that_suits_it():
    texts = [footprint.size_text(count) for count in (1, 8, 1536, 2**20, 2**30)]
    assert texts == ["1 byte", "8 bytes", "1.5 KiB", "1 MiB", "1.00 GiB"]
