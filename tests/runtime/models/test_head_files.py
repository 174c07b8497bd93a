"""Heads are told apart by their files, and one that can't be used is refused or left out."""

import json
import logging
import shutil
import tomllib

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from stepfuse import ConfigError, ModelError
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.loading import probe, resources
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.stored import StoredModel
from support.engines import driving
from support.head_references import DRAFTS, FILE, PROMPT
from support.heads import CASES
from support.processes import run_command
from support.serving import opened

AUTO = {"composition.preset": "auto"}


def first_drafts(model, settings):
    with driving(model, settings) as driver:
        row = driver.start(PROMPT[:-1])
        driver.settle()
        driver.draft(row, PROMPT[-1:], DRAFTS)
        return list(driver.settle()[row].tokens)


def referenced(name):
    return [int(next(iter(best))) for best in json.loads(FILE.read_bytes())[name][0]]


def without_head(pair, folder):
    """As mlx_lm.convert leaves it: the config still declares the head."""
    return shutil.copytree(pair.model, folder, ignore=shutil.ignore_patterns("model-mtp*"))


def changed(source, folder, tensors=dict, metadata=None, **config):
    """A copy of a head's folder, or of the head's file in a checkpoint."""
    folder.mkdir()
    file = next(source.glob("model-mtp*"), source / "model.safetensors")
    mx.save_safetensors(str(folder / "model.safetensors"), tensors(mx.load(str(file))), metadata)
    config = json.loads((source / "config.json").read_bytes()) | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("name", "method", "drafts"),
    [("eagle3", "eagle3", 3), ("dflash", "dflash", 15), ("assistant", "mtp", 3)],
)
def test_auto_finds_the_method_and_its_usual_length(headed, name, method, drafts):
    with driving(headed(name).model, headed(name).settings | AUTO) as driver:
        found = driver.info.composition.draft
    assert (found.method, found.num_draft_tokens, found.adaptive) == (method, drafts, True)


def test_a_checkpoint_drafts_as_a_model_unless_its_head_is_asked_for(headed, tmp_path):
    pair = headed("qwen3.5")
    model, settings = without_head(pair, tmp_path / "m"), {"composition.draft.model": pair.model}
    with driving(model, settings | AUTO) as driver:
        assert driver.info.composition.draft.method == "model"
        assert not driver.info.composition.draft.adaptive
    settings["composition.draft.method"] = "mtp"
    assert first_drafts(model, settings) == referenced("qwen3.5")


@pytest.mark.parametrize("name", ["qwen3.5 experts", "qwen3-next", "glm lite"])
def test_a_head_that_mlx_vlm_split_off(headed, tmp_path, name):
    from mlx_vlm.speculative.drafters.glm4_moe_lite_mtp.split import Glm4MoeLiteMTPSplitter
    from mlx_vlm.speculative.drafters.qwen3_5_mtp import split

    splitter = {
        "qwen3.5 experts": split.Qwen3_5MTPSplitter,
        "qwen3-next": split.Qwen3NextMTPSplitter,
        "glm lite": Glm4MoeLiteMTPSplitter,
    }[name]
    pair = headed(name)
    source = changed(pair.model, tmp_path / "source")
    config = json.loads((source / "config.json").read_bytes())
    (source / "config.json").write_text(json.dumps(config | {"text_config": config}))
    splitter().split(str(source), str(tmp_path / "head"))
    settings = {"composition.draft.model": tmp_path / "head"}
    assert first_drafts(without_head(pair, tmp_path / "m"), settings) == referenced(name)


def test_other_places_for_an_mtp_head(headed, tmp_path):
    qwen, deepseek = headed("qwen3.5"), headed("deepseek")
    model = without_head(qwen, tmp_path / "beside")
    shutil.copy(qwen.model / "model-mtp.safetensors", model / "mtp.safetensors")
    assert first_drafts(model, {"composition.draft": True}) == referenced("qwen3.5")
    alone = {"composition.draft.model": changed(qwen.model, tmp_path / "alone")}
    assert first_drafts(model, alone) == referenced("qwen3.5")
    classes = ["DeepseekV3ForCausalLMNextN"]
    as_first = renamed("model.layers.2.", "model.layers.0.")
    head = changed(deepseek.model, tmp_path / "nextn", as_first, architectures=classes)
    assert first_drafts(deepseek.model, {"composition.draft.model": head}) == referenced("deepseek")


def with_whole_norms(tensors):
    return {name: each + ("norm" in name) for name, each in tensors.items()}


IDS, UNSET = "eagle_aux_hidden_state_layer_ids", {"layer_types": None, "sliding_window": None}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3.5", {"tensors": with_whole_norms}),
        ("eagle3", {"eagle_config": {IDS: [1, 3, 4]}}),
        ("eagle3", {"eagle_config": {IDS: [2, 4, 5]}}),
        # Those two are also its default, and this is not.
        ("eagle3 with a window", {IDS: None, "eagle_config": {IDS: [0, 1, 2]}}),
        ("eagle3", {"num_hidden_layers": 40, "vocab_size": 501, "sliding_window": 4}),
        (
            "eagle3",
            {"architectures": ["LlamaForCausalLM"], "tensors": renamed("midlayer", "layers.0")},
        ),
        (
            "eagle3 of speculators",
            {"norm_before_fc": None, "eagle_config": {"norm_before_fc": True}},
        ),
        ("eagle3 with a window", UNSET | {"use_swa": True, "swa_window_size": 12}),
        (
            "eagle3 with a window",
            {"norm_output": None, "eagle_config": {"return_hidden_post_norm": 1}},
        ),
    ],
)
def test_other_published_ways_to_write_the_same_head(headed, tmp_path, name, change):
    head = changed(headed(name).head, tmp_path / "head", **change)
    assert first_drafts(headed(name).model, {"composition.draft.model": head}) == referenced(name)


@pytest.mark.parametrize("name", ["qwen3.5 experts", "glm", "eagle3", "dflash", "assistant"])
def test_a_quantised_head(headed, tmp_path, name):
    pair = headed(name)
    method = "mtp" if name == "assistant" else CASES[name].method
    module = StoredHead(
        pair.head, method, StoredModel(pair.model, "float32", current_backend())
    ).module
    nn.quantize(module, 32, 8)
    coded = dict(tree_flatten(module.parameters()))
    plain = {key: each for key, each in coded.items() if not key.endswith((".scales", ".biases"))}
    for path in (key.removesuffix("scales") for key in coded if key.endswith(".scales")):
        parts = (coded[path + part] for part in ("weight", "scales", "biases"))
        plain[path + "weight"] = mx.dequantize(*parts, 32, 8)
    kind = {"model_type": "qwen3_5_mtp"} if pair.head == pair.model else {}

    def drafts(folder, tensors):
        head = changed(pair.head, tmp_path / folder, lambda _: tensors, {"format": "mlx"}, **kind)
        return first_drafts(pair.model, {"composition.draft.model": head})

    assert drafts("coded", coded) == drafts("plain", plain)


def test_the_preset_logs_and_skips_a_head_that_is_missing_or_unusable(
    headed, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "stepfuse")
    pair = headed("qwen3.5")

    def reason(model, settings=AUTO):
        caplog.clear()
        with driving(model, settings) as driver:
            assert driver.info.composition.draft is None
            assert len(driver.generate(PROMPT, 2)) == 2
        return caplog.text.partition("serving without this model's MTP head: ")[2]

    model = without_head(pair, tmp_path / "m")
    assert "mlx_lm.convert's drop it" in reason(model)
    tensors = mx.load(str(pair.model / "model-mtp.safetensors"))
    del tensors["mtp.fc.weight"]
    mx.save_safetensors(str(model / "model-mtp.safetensors"), tensors)
    assert "lacks the tensor fc.weight" in reason(model)
    assert not reason(pair.model, AUTO | {"composition.draft": False})
    assert not reason(pair.model, {})

    def require_room(parts, *_):
        if parts[1:]:
            raise ModelError("the model doesn't fit")

    monkeypatch.setattr(resources, "require_room", require_room)
    assert "doesn't fit" in reason(pair.model)


def test_a_head_that_is_dropped_at_the_probe_leaves_its_memory_to_kv(headed, monkeypatch):
    def sizes(settings):
        faults = iter(["its logits differ"])
        monkeypatch.setattr(probe, "fault", lambda *_: next(faults, None))
        with driving(headed("qwen3.5").model, AUTO | {"memory.budget": 2**26} | settings) as driver:
            assert not driver.info.composition.draft
            return driver.info.weight_bytes, driver.engine.memory.budget.shared_free()

    assert sizes({}) == sizes({"composition.draft": False})


OLDER_EAGLE = {"architectures": ["LlamaForCausalLM"], "tensors": renamed("hidden_norm", "other")}


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("eagle3", {"vocab_size": 4096}, "vocabulary size is 4096, and this one's is 500: use the"),
        ("eagle3", {"target_hidden_size": 96}, "hidden size is 96, and this one's is 64"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 9, 3]}, "output of layer 8, and"),
        ("eagle3", {"intermediate_size": 32}, r"is \[96, 64\], where \[32, 64\] would fit: use"),
        ("eagle3", {"hidden_act": "relu"}, "activation is relu"),
        ("eagle3", {"speculators_model_type": "peagle"}, "unknown kind or layout .peagle"),
        ("eagle3", {"tensors": lambda t: t | {"d2t": t["d2t"] + 400}}, "outside the vocabulary"),
        ("dflash", {"num_target_layers": 36}, "number of layers is 36, and this one's is 3"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 1]}}, "lacks 'mask_token_id'"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "unknown kind or layout"),
        ("dflash", {"tensors": lambda t: t | {"x.w": mx.ones(2)}}, "unknown tensor x.w"),
        ("eagle3", OLDER_EAGLE, "unknown kind or layout"),
        ("qwen3.5", {"tensors": lambda t: t | {"mtp.fc.weight_scale_inv": mx.ones(1)}}, "in FP8"),
        ("assistant", {"backbone_hidden_size": 96}, "hidden size is 96"),
        ("qwen3.5", {"metadata": {"format": "mlx"}}, "still lacks the 1 that Qwen leaves out"),
    ],
)
def test_a_head_that_doesnt_fit_is_refused(headed, tmp_path, name, change, complaint):
    head = changed(headed(name).head, tmp_path / "head", **change)
    settings = {"composition.draft.model": head} | AUTO
    with pytest.raises(ModelError, match=complaint), driving(headed(name).model, settings):
        pass


@pytest.mark.anyio
async def test_settings_that_no_head_can_meet_are_refused(tiny, headed, tmp_path):
    eagle, dflash, assistant = (headed(name) for name in ("eagle3", "dflash", "assistant"))
    dropped = without_head(headed("glm"), tmp_path / "m")
    for model, draft, complaint in (
        (dropped, {"method": "mtp"}, "has no MTP head.*name the original checkpoint"),
        (dropped, True, "has no MTP head"),
        (tiny(), True, "composition.draft.model is not set, and this model has no MTP head"),
        (tiny(), {"method": "mtp"}, "MTP heads are supported for qwen3_5, "),
        (tiny(), {"method": "dflash"}, "composition.draft.model is not set"),
        (tiny(), {"model": assistant.head}, "Gemma 4's assistant, and this is a llama model"),
        (
            tiny(),
            {"model": tiny(), "method": "eagle3"},
            'holds a language model: set it to "model"',
        ),
        (eagle.model, {"model": eagle.head, "method": "model"}, "holds an EAGLE-3 head"),
        (dflash.model, {"model": dflash.head, "num_draft_tokens": 16}, "can't be over 15"),
        (tiny("own caches"), {"model": eagle.head}, "use a draft model"),
    ):
        draft = draft is True or {key: str(v) if key == "model" else v for key, v in draft.items()}
        with pytest.raises((ConfigError, ModelError), match=complaint):
            async with opened(model, {"composition.draft": draft}):
                pass
    with pytest.raises(ModelError, match="holds a DFlash head: name the model that it was"):
        async with opened(dflash.head):
            pass


def test_the_printed_settings_leave_a_head_its_own_defaults(headed):
    pair = headed("dflash")
    done = run_command("config", pair.model, "--preset", "auto", "--draft-model", pair.head)
    assert tomllib.loads(done.stdout)["composition"]["draft"] == {"model": str(pair.head)}
