"""Ranks refuse to start if they differ in anything that shapes their shared forward."""

import re
import shutil
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from stepfuse import ConfigError
from stepfuse.runtime.distributed import agreement
from support.engines import config_for


class Ranks:
    """Stands in for a ring. Ranks take turns, and each is compared with the first."""

    def __init__(self):
        self._first = []

    def join(self, folder, settings=None):
        config = config_for(folder, {"distributed.mode": "pipeline"} | (settings or {}))
        earlier = iter(list(self._first))

        def gather(values):
            self._first.append(values)
            return [next(earlier, values), values]

        return agreement.agreed_model(SimpleNamespace(gather=gather), config, lambda: folder)


@pytest.fixture
def ranks(tiny):
    ranks = Ranks()
    ranks.join(tiny())
    return ranks


def refused_for(name):
    return pytest.raises(ConfigError, match=f"differ in their {re.escape(name)}$")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.dtype", "bfloat16"),
        ("model.quantize", 8),
        ("model.activations", "float"),
        ("model.rope_scaling", {"rope_type": "yarn", "factor": 2}),
        ("model.trust_remote_code", True),
        ("composition.preset", "auto"),
        ("composition.kv", {"override": 8}),
        ("composition.paged_kv", {"block_size": 16}),
        ("composition.compiled_decode", False),
        ("distributed.mode", "tensor"),
        ("distributed.timeout_seconds", 5),
    ],
)
def test_a_setting_that_differs_is_named(ranks, tiny, name, value):
    with refused_for(name):
        ranks.join(tiny(), {name: value})


@pytest.mark.parametrize("library", ["mlx", "mlx-lm"])
def test_a_library_that_differs_is_named(ranks, tiny, monkeypatch, library):
    version = agreement.metadata.version
    monkeypatch.setattr(
        agreement.metadata, "version", lambda name: "0" if name == library else version(name)
    )
    with refused_for(f"version of {library}"):
        ranks.join(tiny())


def test_another_kind_of_device_is_named(ranks, tiny, monkeypatch):
    device = agreement.startup.start()._replace(kind="another")
    monkeypatch.setattr(agreement.startup, "start", lambda: device)
    with refused_for("kind of device"):
        ranks.join(tiny())


@pytest.mark.parametrize(
    ("file", "name"),
    [("config.json", "model's weights or config.json"), ("kv_config.json", "kv_config.json")],
)
def test_a_file_that_differs_is_named(ranks, tiny, tmp_path, file, name):
    folder = shutil.copytree(tiny(), tmp_path / "copy")
    (folder / file).write_text("{}")
    with refused_for(name):
        ranks.join(folder)


def test_weights_that_differ_deep_inside_a_tensor_are_named(ranks, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "copy")
    file = folder / "model.safetensors"
    tensor = load_file(file)["lm_head.weight"].tobytes()
    file.write_bytes(file.read_bytes().replace(tensor, tensor[:-4] + bytes(4)))
    with refused_for("model's weights or config.json"):
        ranks.join(folder)


def test_the_models_place_and_what_concerns_requests_may_differ(ranks, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "copy")
    assert ranks.join(folder, {"composition.max_rows": 3, "server.port": 1}) == folder


def test_one_version_with_other_source_is_other_code(tmp_path, monkeypatch):
    (tmp_path / "distributed").mkdir()
    monkeypatch.setattr(agreement, "__file__", str(tmp_path / "distributed" / "agreement.py"))
    (tmp_path / "engine").mkdir()
    names = []
    for source in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "engine" / "core.py").write_text(source)
        names.append(agreement._code.__wrapped__())
    assert names[0] == names[2] != names[1]
