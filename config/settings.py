"""Every setting, with its type and its default."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, fields

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Repetition = Annotated[float, Meta(ge=0.01, le=100)]
Whitespace = Literal["spaced", "compact", "flexible"]
Positive = Annotated[float, Meta(gt=0, le=4096)]
RopeType = Literal["default", "linear", "yarn"]
KEY_PATTERN = r"^[!-~]+\Z"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def byte_count(size: int | str) -> int:
    """The bytes in a size such as `4GiB`, `1.5 GB` or `1024`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", str(size).strip().lower())
    count = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if count < 1:
        raise ValueError(f'{size!r} is not a size such as "512MiB" or "4GiB"')
    return count


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class RopeScaling(Table, frozen=True, kw_only=True):
    """As a config.json has it. Older ones say `type` for `rope_type`."""

    rope_type: RopeType | None = None
    type: RopeType | None = None
    factor: Annotated[float, Meta(ge=1, le=4096)] | None = None
    original_max_position_embeddings: Count | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None

    def __post_init__(self) -> None:
        kinds = {self.rope_type, self.type} - {None}
        if len(kinds) != 1:
            raise ValueError('it needs one rope_type: "yarn", "linear" or "default"')
        (kind,), given = kinds, self.as_config().keys() - {"rope_type", "type"}
        if kind != "default" and self.factor is None:
            raise ValueError(f"{kind} needs a factor")
        if kind != "yarn" and (unused := given - ({"factor"} if kind == "linear" else set())):
            raise ValueError(f"{min(unused)} means nothing with the rope_type {kind}")

    def as_config(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if value is not None}
        return values | dict.fromkeys(("rope_type", "type"), self.rope_type or self.type)


class ModelSettings(Table, frozen=True, kw_only=True):
    id: str = ""
    revision: str | None = None
    aliases: tuple[str, ...] = ()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal[4, 8] | None = None
    activations: Literal["float", "int8"] | None = None
    max_context: Annotated[int, Meta(ge=2)] | None = None
    rope_scaling: RopeScaling | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False


class SamplingDefaults(Table, frozen=True, kw_only=True):
    """Unset values come from the model's generation_config.json, and then from OpenAI's."""

    max_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Fraction | None = None
    top_k: TopK | None = None
    min_p: Fraction | None = None
    repetition_penalty: Repetition | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class GrammarSettings(Table, frozen=True, kw_only=True):
    whitespace: Whitespace = "spaced"
    max_bytes: Count = 2**20
    compile_seconds: Seconds = 10.0


class DenoisingSettings(Table, frozen=True, kw_only=True):
    """Only for a model that denoises. A request can change each."""

    block_length: Annotated[int, Meta(ge=1, le=1024)] = 32
    threshold: Fraction = 0.95
    max_steps: Count | None = None


class Limits(Table, frozen=True, kw_only=True):
    body_bytes: Count = 32 * 2**20
    buffered_bytes: Count = 2**30
    queue: Count = 4096
    queue_per_caller: Count | None = None


class ServerSettings(Table, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    keep_alive_seconds: Seconds = 5.0
    drain_seconds: Annotated[float, Meta(ge=0, le=86400)] = 20.0
    timeout_seconds: Seconds = 75.0
    stuck_seconds: Seconds = 120.0
    api_keys: tuple[Annotated[str, Meta(pattern=KEY_PATTERN)], ...] = ()
    share_prefixes: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    tls_certificate: str | None = None
    tls_key: str | None = None
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("tls_certificate and tls_key need each other")
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin):
                raise ValueError(f'cors_origins: {origin!r} is not like "https://example.com:8443"')
        for name in self.allowed_hosts:
            if not re.fullmatch(r"\*|[a-z0-9_.-]+|[0-9a-f]*(:[0-9a-f]*){2,}", name):
                raise ValueError(
                    f"allowed_hosts: {name!r} is not a name in lower case, with no port"
                )


class PagedKV(Table, frozen=True, kw_only=True):
    block_size: Annotated[int, Meta(ge=1, le=8192)] | None = None
    direct: bool | None = None


DraftMethod = Literal["auto", "model", "mtp", "eagle3", "dflash"]


class DraftSettings(Table, frozen=True, kw_only=True):
    method: DraftMethod | None = None
    model: str | None = None
    num_draft_tokens: Annotated[int, Meta(ge=1, le=32)] | None = None
    adaptive: bool | None = None


Override = Literal["off", "config", 4, 8]


class KVSettings(Table, frozen=True, kw_only=True):
    override: Override | None = None
    turbo_quant: str | None = None
    quantized_kv_start: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    fused_sdpa: bool | None = None


class CompositionSettings(Table, frozen=True, kw_only=True):
    """What the caller chose. `presets.resolve` fills in the rest."""

    preset: Literal["none", "auto"] = "none"
    max_rows: Annotated[int, Meta(ge=1, le=1024)] | None = None
    mixed_prefill: bool | None = None
    mixed_token_budget: Count | None = None
    prefill_tail_split: bool | None = None
    vector_greedy_sampling: bool | None = None
    compiled_decode: bool | None = None
    grammar_jump: bool | None = None
    grammar_proposals: bool | None = None
    fill: bool | None = None
    echo: bool | None = None
    draft: DraftSettings | bool | None = None
    greedy_draft: bool | None = None
    kv: KVSettings | None = None
    paged_kv: PagedKV | bool | None = None

    @property
    def draft_table(self) -> DraftSettings:
        """The `[composition.draft]` table. It is empty if `draft` is unset, true or false."""
        return self.draft if isinstance(self.draft, DraftSettings) else DraftSettings()


class NamedModel(ModelSettings, frozen=True, kw_only=True):
    """A `[models.NAME]` table."""

    preload: bool = False
    idle_seconds: Annotated[float, Meta(gt=0, le=10**9)] | None = None
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    composition: CompositionSettings = field(default_factory=CompositionSettings)
    adapters: dict[str, str] = field(default_factory=dict)


class _Sized(Table, frozen=True, kw_only=True):
    """A table whose `int | str` settings are sizes."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            if (
                entry.type in (int | str, int | str | None)
                and getattr(self, entry.name) is not None
            ):
                try:
                    byte_count(getattr(self, entry.name))
                except ValueError as error:
                    raise ValueError(f"{entry.name}: {error}") from None


class MemorySettings(_Sized, frozen=True, kw_only=True):
    budget: int | str | None = None
    kv_budget: int | str | None = None
    wait_seconds: Annotated[float, Meta(ge=0, le=86400)] = 30.0
    prefix_cache: bool = True
    prefix_cache_dir: str | None = None
    prefix_cache_dir_size: int | str = "10GiB"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefix_cache_dir is not None and not self.prefix_cache:
            raise ValueError("prefix_cache_dir needs prefix_cache to be true")


class CheckpointSettings(_Sized, frozen=True, kw_only=True):
    dir: str | None = None
    size: int | str = "256MiB"
    expiry_seconds: Annotated[float, Meta(gt=0, le=10**9)] = 86400.0


class MediaSettings(Table, frozen=True, kw_only=True):
    allowed_hosts: tuple[str, ...] = ()
    max_tiles: Count | None = None
    max_images: Count = 16
    max_bytes: Count = 20 * 2**20
    max_pixels: Annotated[int, Meta(ge=1, le=80_000_000)] = 50_000_000


DistributedMode = Literal["tensor", "pipeline"]


class DistributedSettings(Table, frozen=True, kw_only=True):
    mode: DistributedMode | None = None
    local_ranks: Annotated[int, Meta(ge=1, le=64)] | None = None
    timeout_seconds: Annotated[float, Meta(ge=1, le=86400)] = 60.0
    start_seconds: Annotated[float, Meta(ge=1, le=86400)] = 3600.0

    @property
    def split(self) -> DistributedMode | None:
        """How the model is shared out, or None if one process holds all of it."""
        if self.local_ranks == 1 or not (self.mode or self.local_ranks):
            return None
        return self.mode or "pipeline"


class Settings(Table, frozen=True, kw_only=True):
    version: Literal[1] = 1
    model: ModelSettings = field(default_factory=ModelSettings)
    models: dict[str, NamedModel] = field(default_factory=dict)
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    grammar: GrammarSettings = field(default_factory=GrammarSettings)
    denoising: DenoisingSettings = field(default_factory=DenoisingSettings)
    server: ServerSettings = field(default_factory=ServerSettings)
    composition: CompositionSettings = field(default_factory=CompositionSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    checkpoints: CheckpointSettings = field(default_factory=CheckpointSettings)
    adapters: dict[str, str] = field(default_factory=dict)
    media: MediaSettings = field(default_factory=MediaSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
