"""Tokenizers that are a model's own Python, in the three ways that models on the hub have them.

This file is also that code: `install` copies it into a model's folder.
"""

import base64
import json
import shutil
import unicodedata
from pathlib import Path

import sentencepiece
import tiktoken
from transformers import PreTrainedTokenizer

# As Kimi's does, it keeps Chinese apart by intersecting classes.
PATTERN = r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Han}]]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # noqa: E501
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|reserved|>"]


class OnTiktoken(PreTrainedTokenizer):
    """Its tokens are named by their bytes, as Qwen's first tokenizer has them."""

    vocab_files_names = {"vocab_file": "tiktoken.model"}  # noqa: RUF012

    def __init__(self, vocab_file, **options):
        pairs = map(bytes.split, Path(vocab_file).read_bytes().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in pairs}
        special = {name: len(ranks) + at for at, name in enumerate(SPECIAL)}
        self.model = tiktoken.Encoding(
            "own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
        )
        self.ids = ranks | special
        self.names = list(self.ids)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.ids)

    def get_vocab(self):
        return dict(self.ids)

    def encode(self, text, **_):
        return self.model.encode(text, allowed_special="all")

    def decode(self, tokens, **_):
        return self.model.decode(tokens)

    def tokenize(self, text, **_):
        return [self.names[token] for token in self.encode(text)]

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, index):
        return self.names[index]


class Normalising(OnTiktoken):
    """Its Python has a rule that tiktoken knows nothing of, and writes its own prompts."""

    def __init__(self, vocab_file, **options):
        # Where transformers 4 had it.
        from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

        self.byte_names = bytes_to_unicode()
        super().__init__(vocab_file, **options)

    def encode(self, text, **_):
        return super().encode(unicodedata.normalize("NFC", text))

    def apply_chat_template(self, conversation, **_):
        turns = (
            f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in conversation
        )
        return "".join(turns) + "<|im_start|>assistant\n"


class OnSentencePiece(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "pieces.model"}  # noqa: RUF012

    def __init__(self, vocab_file, **options):
        self.sp_model = sentencepiece.SentencePieceProcessor(vocab_file)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.sp_model)

    def get_vocab(self):
        return {self.sp_model.id_to_piece(token): token for token in range(self.vocab_size)}

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [self.convert_tokens_to_ids(SPECIAL[0]), *token_ids_0]

    def _tokenize(self, text):
        return self.sp_model.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.id_to_piece(index)


class OnNoLibrary(PreTrainedTokenizer):
    """Takes the longest token that fits, from the end of a text. A character stands for a byte."""

    vocab_files_names = {"vocab_file": "words.json"}  # noqa: RUF012

    def __init__(self, vocab_file, **options):
        self.names = json.loads(Path(vocab_file).read_text())
        self.ids = {name: token for token, name in enumerate(self.names)}
        super().__init__(special_tokens_pattern="none", **options)

    @property
    def vocab_size(self):
        return len(self.names)

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text):
        rest, tokens = text.encode().decode("latin-1"), []
        while rest:
            tokens.insert(
                0, next(rest[-size:] for size in range(12, 0, -1) if rest[-size:] in self.ids)
            )
            rest = rest.removesuffix(tokens[0])
        return tokens

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, index):
        return self.names[index]


def install(folder, kind, tokens, corpus):
    """Replaces a model's tokenizer. `tokens` are the bytes of a byte-level BPE's, by rank."""
    name, _, algorithm = kind.partition(":")
    (folder / "tokenizer.json").unlink()
    shutil.copy(__file__, folder / "tokenization_own.py")
    file, first = folder / globals()[name].vocab_files_names["vocab_file"], len(tokens)
    if name == "OnSentencePiece":
        with file.open("wb") as writer:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(corpus),
                model_writer=writer,
                model_type=algorithm,
                vocab_size=400,
                hard_vocab_limit=False,
                byte_fallback=True,
                control_symbols=SPECIAL,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                minloglevel=2,
            )
        first = 3
    elif name == "OnNoLibrary":
        file.write_text(json.dumps([data.decode("latin-1") for data in tokens] + SPECIAL))
    else:
        file.write_bytes(
            b"\n".join(b"%b %d" % (base64.b64encode(t), at) for at, t in enumerate(tokens))
        )
    added = {
        first + at: {"content": token, "special": "think" not in token}
        for at, token in enumerate(SPECIAL[:5])
    }
    changes = {
        "tokenizer_config.json": {
            "tokenizer_class": name,
            "auto_map": {"AutoTokenizer": [f"tokenization_own.{name}", None]},
            "added_tokens_decoder": added,
        },
        "config.json": {"eos_token_id": first + 2},
    }
    for each, change in changes.items():
        (folder / each).write_text(json.dumps(json.loads((folder / each).read_text()) | change))
    return folder
