"""Reading weights: their types, the order of the work, and its progress."""

import io
import json
import threading
from contextlib import contextmanager

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_model

from stepfuse.config import long_work, progress
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.models import reading
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.models.stored import StoredModel
from support import architectures
from support.engines import driving
from support.sight import write_qwen


def loaded_in_bfloat16(folder):
    backend = current_backend()
    model = Model(StoredModel(folder, "bfloat16", backend))
    return dict(tree_flatten(model.stock(backend)[0]._model.parameters()))


def test_the_cast_leaves_a_recurrences_rates_as_they_are(tmp_path):
    stored = mx.load(str(architectures.write(tmp_path, "mamba2") / "model.safetensors"))
    weights = loaded_in_bfloat16(tmp_path)
    wide = {path for path, weight in weights.items() if weight.dtype != mx.bfloat16}
    assert {path.rpartition(".")[2] for path in wide} == {"A_log", "dt_bias"}
    assert all(mx.array_equal(weights[path], stored[path]) for path in wide)


@pytest.mark.parametrize(
    ("name", "kept"), [("qwen3_next", {"A_log", "dt_bias"}), ("dots1", {"e_score_correction_bias"})]
)
def test_what_must_be_float32_is_known_without_a_cast_predicate(tmp_path, name, kept):
    source = StoredModel(architectures.write(tmp_path, name), "bfloat16", current_backend())
    wide = (path for path, w in source.weights().items() if source.type_for(path, w) == mx.float32)
    assert {path.rpartition(".")[2] for path in wide} == kept


def test_a_text_models_own_predicate_holds_inside_its_wrapper(tmp_path, monkeypatch):
    def spares_norms(self, path):
        return "norm" not in path

    monkeypatch.setattr(
        "mlx_lm.models.gemma3_text.Model.cast_predicate", spares_norms, raising=False
    )
    weights = loaded_in_bfloat16(architectures.write(tmp_path, "gemma3"))
    assert all((weight.dtype == mx.float32) == ("norm" in path) for path, weight in weights.items())


def test_nvfp4_experts_keep_their_global_scales(tmp_path):
    model, config = load_model(architectures.write(tmp_path, "qwen3_moe"))
    model.set_dtype(mx.bfloat16)
    form = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    for module in model.modules():
        for name, layer in module.items():
            if isinstance(layer, SwitchLinear):
                module[name] = layer.to_quantized(**form, global_scale=True)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization": form}))
    source = StoredModel(tmp_path, "bfloat16", current_backend())
    scales = {path: w for path, w in source.weights().items() if path.endswith("global_scale")}
    assert {source.type_for(*each) for each in scales.items()} == {mx.float32}
    if mx.default_device() == mx.gpu:  # MLX has these products nowhere else
        want = model(mx.array([PROBE_TOKENS]))[0].astype(mx.float32)
        assert mx.linalg.norm(Model(source).probe_logits - want) < 0.01 * mx.linalg.norm(want)


def operations(arrays):
    """The kinds of operation that evaluating these arrays would run."""
    mx.export_to_dot(graph := io.StringIO(), *arrays)
    labels = (line.partition('label ="')[2] for line in graph.getvalue().splitlines())
    return {label.partition('"')[0] for label in labels if label}


def with_separate_experts(folder):
    """As the hub has them. mlx-lm stacks them, which is work for the device."""
    file = str(architectures.write(folder, "qwen3_moe") / "model.safetensors")
    weights = {}
    for name, tensor in mx.load(file).items():
        if "switch_mlp" in name:
            weights |= {
                name.replace("switch_mlp", f"experts.{at}"): w for at, w in enumerate(tensor)
            }
        else:
            weights[name] = tensor
    mx.eval(weights)
    mx.save_safetensors(file, weights)
    return folder


@pytest.mark.parametrize("kind", ["experts", "drafted", "vision"])
def test_no_evaluation_both_reads_a_file_and_computes(tiny, tmp_path, monkeypatch, kind):
    seen, evaluate = [], mx.eval

    def watched(*trees):
        seen.append(operations(a for _, a in tree_flatten(trees) if isinstance(a, mx.array)))
        evaluate(*trees)

    if kind == "drafted":
        folder, settings = tiny(stored="bfloat16"), {"composition.draft.model": tiny("hybrid")}
    else:
        write = (
            with_separate_experts if kind == "experts" else lambda at: write_qwen(at, "qwen2_vl")
        )
        folder, settings = write(tmp_path), {}
    monkeypatch.setattr(mx, "eval", watched)
    with driving(folder, settings) as driver:
        if kind == "vision":
            mx.eval(driver.engine.target.runner.forward._encoder._model.parameters())
    reads = [each for each in seen if "Load" in each]
    assert reads == [{"Load"}] * (1 if kind == "experts" else 2)
    assert "Load" not in seen[-1]


@contextmanager
def recorded(after_each=lambda: None):
    stages = {}

    @contextmanager
    def display(name, total):
        stages[name] = total, (amounts := [])
        yield lambda amount: (amounts.append(amount), after_each())

    with progress.shown_by(display):
        yield stages


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_progress_counts_the_bytes_of_the_text_model(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 2**16)
    size = sum(w.nbytes for w in mx.load(str(tiny(kind) / "model.safetensors")).values())
    with recorded() as stages, driving(tiny(kind)):
        pass
    assert stages["loading weights"][0] == size
    for total, amounts in (stages["loading weights"], stages["preparing weights"]):
        assert len(amounts) > 1
        assert sum(amounts) == total


def test_a_vision_tower_that_is_not_served_is_not_read(tmp_path):
    file = str(architectures.write(tmp_path, "gemma3") / "model.safetensors")
    mx.eval(text := mx.load(file))
    mx.save_safetensors(file, text | {"vision_tower.weight": mx.ones(99)})
    with recorded() as stages:
        StoredModel(tmp_path, "auto", current_backend()).read()
    assert stages["loading weights"][0] == sum(weight.nbytes for weight in text.values())


def test_a_cancelled_load_stops_between_tensors(tiny, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 1)
    cancel = threading.Event()
    with (
        recorded(cancel.set) as stages,
        pytest.raises(long_work.Cancelled),
        long_work.cancelled_by(cancel),
        driving(tiny()),
    ):
        pass
    assert [len(amounts) for _, amounts in stages.values()] == [1]
