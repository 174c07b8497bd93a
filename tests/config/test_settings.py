import re
from pathlib import Path

import pytest

from stepfuse import Config, ConfigError
from stepfuse.config.loading import parse_assignments, setting_types
from stepfuse.config.presets import Composition, Paging, denoising, encoding, resolve
from stepfuse.config.settings import byte_count

ROOT = Path(__file__).parents[2]
TEXT = '# café\n[model]\nid = "org/name"\n\n[composition]\nmax_rows = 4\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_toml_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    config = Config.load(tmp_path / "a.toml")
    assert (config.model.id, config.composition.max_rows) == ("org/name", 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[composition]\nmax_row = 2",
            "composition.max_row is not a setting; did you mean max_rows?",
        ),
        ("[server]\nmax-rows = 2", "did you mean composition.max_rows?"),
        ("[models.e]\nkind = 'embedding'", "kind is read from its files"),
        ("[models.e]\nmodel = 'org/name'", "or its folder, goes in id"),
        ("[models.e]\nidle = 3", "models.e.idle is not a setting; the choices are"),
        ("[models.e.samplng]\ntop_k = 3", "did you mean sampling?"),
        ("[model.sampling]\ntop_k = 3", "did you mean sampling?"),
        ("[model]\nidle_seconds = 3", "only a [models.NAME] takes it"),
        ("[model.embed]\nid = 'org/name'", "table is [models.embed]"),
        ("[model.rerank]", "table is [models.rerank]"),
        ("[model.qwen2.5]\nid = 'org/name'", '[models."qwen2.5"]'),
        ("[models.qwen2.5]\nid = 'org/name'", 'has dots: [models."qwen2.5"]'),
        ("[models.qwen2.5-0.5b]\nid = 'org/name'", '[models."qwen2.5-0.5b"]'),
        ("[adapters]\nv1.5 = 'folder'", "a name that has dots needs quotes"),
        ("[modle]", "did you mean model?"),
        ("[composition.paged_kv]\nblocksize = 2", "did you mean block_size?"),
        ("[composition]\npreset = 'atuo'", "did you mean auto?"),
        ("[model]\ndtype = 'bf16'", "it takes auto, bfloat16"),
        ("[composition]\nmax_rows = 0", "composition.max_rows: expected int >= 1"),
        ("[server]\nport = '80'", "server.port: expected int, got str"),
        ("[sampling]\ntemperature = nan", "sampling.temperature"),
        ("model = 'org/name'", "model: expected object"),
        ("[media]\nmax_bytes = 'lots'", "media.max_bytes: 'lots' is not a size"),
        ("[memory]\nkv_budget = 'lots'", "kv_budget: 'lots' is not a size"),
        ("model = 'org/name'", "a model's name goes in model.id"),
        ("server.api_keys = ['']", "server.api_keys[0]: expected str matching"),
        ("server.api_keys = ['a b']", "with no spaces"),
        ("version = 2", "version can't be 2"),
        ("[model\n", "line 1"),
        ("# café", "is not UTF-8"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_bytes(text.encode("latin-1"))
    with pytest.raises(ConfigError, match=re.escape(message)):
        Config.load(tmp_path / "a.toml")


def test_a_folder_is_relative_to_the_file_that_names_it(tmp_path):
    (tmp_path / "org" / "name").mkdir(parents=True)
    (tmp_path / "a.toml").write_text(TEXT)
    assert Config.load(tmp_path / "a.toml").model.id == str(tmp_path / "org" / "name")


@pytest.mark.parametrize(
    "key",
    [
        *("checkpoints.dir", "memory.prefix_cache_dir", "model.chat_template", "adapters.mine"),
        *("server.tls_certificate", "server.tls_key"),
    ],
)
@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("", "is empty"),
        (" ", "is empty"),
        ("a\0b", "null character"),
        ("~no one/a", "unknown user"),
    ],
)
def test_what_is_no_path_is_refused_by_name(tmp_path, key, value, complaint):
    with pytest.raises(ConfigError, match=f"^{key}.*{complaint}"):
        Config.from_dict({}, {key: value})
    if complaint == "is empty":  # and not taken for the file's own folder
        (tmp_path / "a.toml").write_text(f"{key} = '{value}'")
        with pytest.raises(ConfigError, match=f"^{key} is empty"):
            Config.load(tmp_path / "a.toml")


def test_assignments_are_toml_or_bare_strings():
    overrides = parse_assignments(["model.id=org/name", "model.aliases=['a']", "server.port = 1"])
    assert overrides == {"model.id": "org/name", "model.aliases": ["a"], "server.port": 1}
    with pytest.raises(ConfigError, match="KEY=VALUE"):
        parse_assignments(["max_rows"])


def test_sizes():
    assert [byte_count(size) for size in ("4GiB", "1.5 GB", "512mib", 7)] == [
        2**32,
        15 * 10**8,
        2**29,
        7,
    ]


def composition(device, obstacle=None, **chosen):
    return resolve(Config.from_dict({"composition": chosen}).composition, device, obstacle)


def test_the_caller_beats_the_preset_which_beats_the_default():
    assert composition("cuda") == Composition()
    auto = composition("cuda", preset="auto", max_rows=3, paged_kv={"block_size": 32})
    assert (auto.max_rows, auto.mixed_prefill, auto.paged_kv) == (
        3,
        True,
        Paging(block_size=32, direct=True),
    )
    assert composition("cuda", preset="auto", paged_kv=False).paged_kv is None
    assert (
        composition("cpu", paged_kv=True).paged_kv
        == composition("cpu", paged_kv={}).paged_kv
        == Paging(direct=True)
    )
    assert composition("cpu", "no compiler", paged_kv=True).paged_kv == Paging()
    assert composition("cpu", paged_kv={"direct": False}).paged_kv == Paging()
    assert composition("cpu", preset="auto", paged_kv={"block_size": 5}).paged_kv.direct
    assert composition("cuda", "odd heads", preset="auto").paged_kv is None


def test_auto_on_cuda_jumps_and_echoes_but_takes_no_proposals_from_a_grammar():
    auto = composition("cuda", preset="auto")
    assert (auto.grammar_jump, auto.echo, auto.grammar_proposals) == (True, True, False)
    assert not composition("cuda", preset="auto", echo=False).echo


@pytest.mark.parametrize(("device", "released"), [("cpu", True), ("cuda", False), ("metal", False)])
@pytest.mark.parametrize("asked", [None, False, True])
def test_auto_keeps_a_denoisers_jumps_as_released_since_they_change_its_text(
    device, released, asked
):
    chosen = {"preset": "auto"} | ({} if asked is None else {"grammar_jump": asked})
    resolved = denoising(Config.from_dict({"composition": chosen}), device, keeps_kv=True)
    assert resolved.grammar_jump is (released if asked is None else asked)


def test_auto_on_metal_is_the_portable_paths_and_keeps_the_output():
    auto = composition("metal", preset="auto")
    assert auto == composition("cpu", preset="auto", paged_kv=False)
    assert (auto.max_rows, auto.mixed_prefill, auto.grammar_jump) == (32, True, True)
    assert (auto.fill, auto.kv, auto.paged_kv) == (False, Composition().kv, None)


@pytest.mark.parametrize(
    ("device", "obstacle", "block_size", "reason"),
    [
        ("cpu", "no compiler", 16, "no compiler"),
        ("metal", None, 16, "NVIDIA"),
        ("cuda", "odd heads", 16, "odd heads"),
        ("cuda", None, 24, "multiple of 16"),
    ],
)
def test_direct_is_refused_by_name(device, obstacle, block_size, reason):
    with pytest.raises(ConfigError, match=rf"paged_kv\..*{reason}"):
        composition(device, obstacle, paged_kv={"direct": True, "block_size": block_size})


@pytest.mark.parametrize(
    "file", sorted((ROOT / "config").glob("*.toml")), ids=lambda file: file.name
)
def test_the_examples_load_with_every_line_switched_on(file, tmp_path):
    assert Config.load(file).composition.preset == "auto"
    (tmp_path / "a.toml").write_text(
        re.sub(r"^# (?=\w+ = |\[)", "", file.read_text(), flags=re.MULTILINE)
    )
    assert Config.load(tmp_path / "a.toml").model.id


def test_every_setting_is_documented():
    page, names = (ROOT / "docs" / "configuration.md").read_text(), list(setting_types())
    leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
    assert [name for name in leaves if f"`{name}`" not in page] == []


@pytest.mark.parametrize(("name", "value"), [("threshold", 0), ("max_steps", 4)])
def test_an_encoder_refuses_denoising_settings(name, value):
    with pytest.raises(ConfigError, match=f"denoising.{name} can't be used: .* an encoder"):
        encoding(Config.from_dict({"denoising": {name: value}}))
