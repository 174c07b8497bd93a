"""Finding a model: revisions on the hub, and what is said of formats that aren't served."""

import json
import shutil

import mlx.core as mx
import pytest

from stepfuse import ConfigError, ModelError, Request
from stepfuse.runtime.models.files import fingerprint, locate
from support.engines import driving
from support.hub import local_hub
from support.models import stock_greedy, tokens_for
from support.serving import opened

NAME = "harbour/tiny"
GGUF = b"GGUF\x03\0\0\0"


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "cache") as running:
        yield running


def folder_of(parent, files):
    for name, content in files.items():
        (file := parent / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return parent / "files"


@pytest.mark.anyio
async def test_a_revision_pins_the_weights_and_the_tokenizer_but_not_the_drafter(tiny, hub):
    old, prompt = tiny(seed=1, added=("<old>",)), tokens_for(0, 9)
    hub.publish(NAME, tiny())
    hub.publish(NAME, old, branch="v1")
    hub.publish("harbour/drafter", tiny())
    settings = {"model.revision": "v1", "composition.draft.model": "harbour/drafter"}
    async with opened(NAME, settings) as runtime:
        result = await runtime.generate(Request(prompt=prompt, temperature=0, max_tokens=4))
        assert list(result.tokens) == stock_greedy(old, prompt, 4)
        assert len(runtime.model_info.vocabulary.encode("<old>")) == 1
        assert runtime.model_info.fingerprint == fingerprint(old, whole=False)
    assert fingerprint(locate(NAME), whole=False) == fingerprint(tiny(), whole=False)
    assert fingerprint(tiny(), whole=False) != fingerprint(old, whole=False)


def test_each_revision_is_found_again_with_no_network(tiny, hub):
    commits = {None: hub.publish(NAME, tiny()), "v1": hub.publish(NAME, tiny(seed=1), "v1")}
    commits[commits["v1"]] = commits["v1"]
    for _ in range(2):
        hub.requests = 0
        assert {each: locate(NAME, revision=each).name for each in commits} == commits
    assert hub.requests == 0


def test_a_revision_that_cannot_be_honoured_is_refused_by_name(tiny, hub):
    hub.publish(NAME, tiny())
    locate(NAME)
    with pytest.raises(ModelError, match=r"model\.revision \(v9\)"):
        locate(NAME, revision="v9")
    with pytest.raises(ConfigError, match=r"model\.revision is for a model on the hub"):
        locate(str(tiny()), revision="v1")


def test_only_what_is_read_is_downloaded(tiny, hub, tmp_path):
    plain = {path.name for path in tiny().iterdir()} | {"additional_chat_templates/tool_use.jinja"}
    code = {"tokenization.py", "tokenizer.jsonl"}
    unread = {"model.gguf", "onnx/config.json", "models/old.safetensors", "scripts/train.py"}
    folder = folder_of(tmp_path, dict.fromkeys(plain | code | unread, b"?"))
    hub.publish(NAME, shutil.copytree(tiny(), folder, dirs_exist_ok=True))
    assert {*plain} == {str(p.relative_to(at)) for at in [locate(NAME)] for p in at.rglob("*.*")}
    assert all((locate(NAME, with_code=True) / name).exists() for name in code)
    assert not unread & set(hub.downloaded)


@pytest.mark.parametrize("beside", [{}, {"config.json": b"{}"}], ids=["alone", "with a config"])
def test_a_gguf_repository_names_its_original_and_is_not_downloaded(hub, tmp_path, beside):
    folder = folder_of(tmp_path, {"Q4_K_M/tiny-00001-of-00002.gguf": GGUF} | beside)
    hub.publish("someone/tiny-quants", folder, card={"base_model": [NAME]})
    with pytest.raises(ModelError, match=f"is in GGUF.* Use {NAME}, or .*mlx_lm.convert"):
        locate("someone/tiny-quants")
    assert hub.downloaded == list(beside)


def test_a_gguf_file_is_known_by_its_content_or_by_how_it_is_named(hub, tmp_path):
    folder = folder_of(tmp_path, {"tiny.gguf": GGUF, "sha256-1f": GGUF})
    on_hub = ["a/tiny-GGUF:latest", "hf.co/a/tiny:UD-Q4_K_XL", "a/tiny/tiny-Q8_0.gguf"]
    for name in (folder, *folder.iterdir(), *on_hub):
        with pytest.raises(ModelError, match=r"is in GGUF.*mlx-community"):
            locate(str(name))
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["config.json", "pytorch_model.bin"], "save_pretrained"),
        (["adapter_config.json", "adapter_model.safetensors"], r"under \[adapters\]"),
        (["config.json", "consolidated.safetensors"], "layout of transformers"),
    ],
)
def test_other_formats_say_what_to_use(hub, tmp_path, names, advice):
    hub.publish(NAME, folder := folder_of(tmp_path, dict.fromkeys(names, b"{}")))
    for name in (NAME, str(folder)):
        with pytest.raises(ModelError, match=advice):
            locate(name)
    with pytest.raises(ModelError, match="is a file: name the folder"):
        locate(str(folder / names[1]))


def test_a_fault_of_the_gpu_is_not_blamed_on_a_file(tiny, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("cudaMallocManaged(&data, size) failed: out of memory")

    folder = tiny()
    monkeypatch.setattr(mx, "load", fail)
    with pytest.raises(ModelError, match=r"^the GPU failed .* out of memory"), driving(folder):
        pass


def test_a_download_that_was_cut_short_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    whole = (file := folder / "model.safetensors").read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"), driving(folder):
        pass
    mx.save_safetensors(str(file), {"lm_head.weight": mx.zeros((500, 64))})
    index = {"weight_map": {"model.norm.weight": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=r"lacks model-2\.safetensors"), driving(folder):
        pass


@pytest.mark.parametrize("answer", ["401 Unauthorized", "403 Forbidden", "404 Not Found"])
def test_a_name_that_the_hub_refuses_ends_with_its_answer(hub, answer):
    hub.status_if_absent = int(answer[:3])
    with pytest.raises(ModelError, match=f"check the name, .* gated: it answered {answer}$"):
        locate("harbour/misspelt")
