"""Loads a model's tokenizer, whether it is a tokenizer.json or the model's own Python."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from stepfuse.config.log import log
from stepfuse.runtime.models.files import load_failure, read_json

# Text on which tokenizers' rules tend to differ.
_SAMPLES = (
    "The harbour's boats DON'T wait;  they sail at 06:45, 1234567 times.\n\n",
    '\tdef tide(x):\r\n        return {"ok": [true, null]}  \n',
    " naïve Ångström, e\u0301, \uff21, приливы, 潮水退了Tide。しお 🌊 </done>",
)


class LoadedTokenizer(NamedTuple):
    wrapper: Any
    """mlx-lm's, which renders chat templates."""
    backend: Tokenizer
    own_encode: Callable[[str], list[int]] | None
    """The model's code for cutting a text into tokens, if `backend` would cut it otherwise."""


def load_tokenizer(folder: Path, trusted: bool) -> LoadedTokenizer:
    from mlx_lm import utils

    try:
        if not trusted and _needs_its_code(folder):
            raise ValueError("it needs trust_remote_code")
        if trusted:
            _restore_moved_names()
        wrapper = utils.load_tokenizer(folder, {"trust_remote_code": trusted})
        loaded = _with_backend(wrapper)
        if loaded.backend.get_vocab_size(with_added_tokens=False) < 16:
            raise ValueError("its vocabulary file is missing")
    except Exception as error:
        raise load_failure(f"can't load the tokenizer in {folder}", error) from error
    return loaded


def _needs_its_code(folder: Path) -> bool:
    """Without that code, transformers would guess the rules of a tiktoken vocabulary."""
    has_own = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    on_tiktoken = any(folder.glob("*tiktoken*"))
    return on_tiktoken and not has_own and "auto_map" in read_json(folder / "tokenizer_config.json")


def _restore_moved_names() -> None:
    """Tokenizers written for transformers 4, Kimi's among them, import this from its old place."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.models.gpt2 import tokenization_gpt2

    vars(tokenization_gpt2).setdefault("bytes_to_unicode", bytes_to_unicode)


def _with_backend(wrapper: Any) -> LoadedTokenizer:
    source = wrapper._tokenizer
    backend = getattr(source, "backend_tokenizer", None)
    if backend is not None and type(source).__module__.startswith("transformers."):
        return LoadedTokenizer(wrapper, backend, None)
    from stepfuse.actors.models.tokenizer_conversion import converted, has_known_rules, own_tokens

    has_rules = backend is not None or has_known_rules(source)
    backend = converted(source) if backend is None else backend
    own_encode = partial(own_tokens, source)
    texts = [*_SAMPLES, f"{source.eos_token or ''} ".join(_SAMPLES)]
    agrees = (backend.encode(t, add_special_tokens=False).ids == own_encode(t) for t in texts)
    if has_rules and all(agrees):
        return LoadedTokenizer(wrapper, backend, None)
    log.info(f"prompts are tokenized in Python, by the model's {type(source).__name__}")
    return LoadedTokenizer(wrapper, backend, own_encode)
