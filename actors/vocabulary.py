"""A model's tokenizer: text to tokens, and each token to its exact bytes."""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

import llguidance
from tokenizers import Tokenizer

from stepfuse.actors.types import TokenLogprob
from stepfuse.config.errors import ModelError

FIRST_MARK = 256
"""In a string of symbols, a character below this is a byte, and any other a whole token."""


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def spelt(text: str) -> str:
    """The symbols of a text in ordinary tokens."""
    return text.encode().decode("latin-1")


def _merged_names(merge: str | list[str]) -> tuple[str, ...]:
    """The two tokens that a BPE merge uses, and the one that it makes."""
    pair = merge.split(" ") if isinstance(merge, str) else merge
    return (*pair, "".join(pair))


def _without_tokens_from(size: int, definition: str) -> str:
    """Removes the tokens whose id is `size` or more, so that other tokens spell their text."""
    spec = json.loads(definition)
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < size]
    model = spec["model"]
    if not isinstance(model["vocab"], dict):
        del model["vocab"][size:]
    elif gone := {name for name, id in model["vocab"].items() if id >= size}:
        model["vocab"] = {name: id for name, id in model["vocab"].items() if id < size}
        model["merges"] = [m for m in model.get("merges", ()) if gone.isdisjoint(_merged_names(m))]
    return json.dumps(spec)


def _without_marks(definition: str) -> str:
    """llguidance encodes a grammar's forced text, and then can't take a special token as text.

    So its copy of the tokenizer has them under names that no text spells.
    """
    spec, secret = json.loads(definition), secrets.token_hex(8)
    names = {}
    for token in spec["added_tokens"]:
        if token["special"] or re.fullmatch("<.*>", token["content"]):
            names[token["content"]] = f"<{secret}{token['id']}>"
    model = spec["model"]
    for merge in model.get("merges", ()):  # what a merge uses or makes is an ordinary token too
        for name in _merged_names(merge):
            names.pop(name, None)
    for token in spec["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(name, name): id for name, id in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(name, name), score] for name, score in model["vocab"]]
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    return json.dumps(spec)


class Vocabulary:
    """Safe to share between threads. `size` is the width of the model's logits."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        size: int,
        eos: Iterable[int],
        own_encode: Callable[[str], list[int]] | None = None,
    ) -> None:
        """`own_encode` is the model's code for what `tokenizer` would cut into other tokens."""
        self._own_encode = own_encode
        self.unembedded = sorted(name for name, id in tokenizer.get_vocab().items() if id >= size)
        """The tokenizer's tokens that the model lacks, such as Gemma 3 1B's image token."""
        definition = tokenizer.to_str()
        self._tokenizer = Tokenizer.from_str(
            _without_tokens_from(size, definition) if self.unembedded else definition
        )
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.size = size
        self.eos = frozenset(eos)
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {id: token.content for id, token in added.items() if token.special}
        try:
            self.guidance = llguidance.LLTokenizer(
                _without_marks(self._tokenizer.to_str()),
                n_vocab=size,
                eos_token=sorted(self.eos) or None,
            )
        except ValueError as error:
            raise ModelError(
                f"the tokenizer is neither byte-level nor SentencePiece: {error}"
            ) from None
        self.bytes = [self._spell(token, added.get(token)) for token in range(size)]
        self.spellings = [
            self._controls[token].encode() if token in self._controls else data
            for token, data in enumerate(self.bytes)
        ]
        """As `bytes`, but a control token has its name."""
        self.longest_token = max(map(len, self.spellings))
        self._marks = {
            t.content: id for id, t in added.items() if self.guidance.is_special_token(id)
        }
        self._mark_names = _any_of(self._marks)
        self.symbols = [data.decode("latin-1") for data in self.bytes]
        """Each token as one character for each byte. A token that no text can match, such as
        `</think>`, is one character of its own, so it differs from its name spelt out."""
        self._mark_bytes = {}
        for token in self._marks.values():
            self._mark_bytes[FIRST_MARK + token] = self.symbols[token]
            self.symbols[token] = chr(FIRST_MARK + token)
        self._control_names = _any_of(self._controls.values())
        self._wedge = "".join(chr(0xF0000 + secrets.randbelow(0xFFF0)) for _ in range(4))
        framed, bare = (self._encode("a", add_special_tokens=adds) for adds in (True, False))
        self._opening = framed[: framed.index(bare[0])]
        self.closing = tuple(framed[framed.index(bare[-1]) + 1 :])
        """What the tokenizer puts after a whole text, such as BERT's separator."""
        self.adds_space = self.decode(self.encode("a")) == " a"
        """SentencePiece puts a space before a text, which is no part of it."""
        self.matching = lru_cache(maxsize=256)(self._matching)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self._own_encode is None:
            return self._encode(text, add_special_tokens)
        # The model's code would take a typed control token for the real one, so it isn't given
        # the stretch between two real ones that has one.
        ids = []
        for part in self._control_names.split(text) if self._has_wedge(text) else [text]:
            ids += self._encode(part) if self._has_wedge(part) else self._encode_by_model(part)
        return [*self._opening, *ids, *self.closing] if add_special_tokens else ids

    def pieces(self, text: str) -> list[str | int]:
        """Cut a template's text into plain text and the ids of tokens that no text can match."""
        parts = self._mark_names.split(text)
        return [self._marks[part] if at % 2 else part for at, part in enumerate(parts) if part]

    def by_id(self, lark: str) -> str:
        """A Lark grammar, with the special tokens that it names given by their ids."""

        def swap(found: re.Match[str]) -> str:
            return f"<[{self._marks[found[0]]}]>" if found[0] in self._marks else found[0]

        return re.sub(r'"(?:\\.|[^"\\])*"|//.*|/(?:\\.|[^/\\\n])+/|<[^<>\s]+>', swap, lark)

    def symbols_of(self, text: str) -> str:
        """A template's text, in which the names of special tokens stand for those tokens."""
        pieces = self.pieces(text)
        return "".join(spelt(p) if isinstance(p, str) else chr(FIRST_MARK + p) for p in pieces)

    def tokens_of(self, symbols: str) -> list[int]:
        """The usual tokens of these symbols in the middle of a reply."""
        tokens = []
        for plain, mark in re.findall(r"([\x00-\xff]+)|(.)", symbols):
            data = plain.encode("latin-1")
            tokens += [ord(mark) - FIRST_MARK] if mark else self.guidance.tokenize_bytes(data)
        return tokens

    def bytes_of(self, symbols: str) -> bytes:
        """Control tokens have none."""
        return symbols.translate(self._mark_bytes).encode("latin-1")

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.bytes[token] for token in tokens).decode(errors="replace")

    def text_of(self, tokens: list[int]) -> str:
        """The tokenizer's own inverse of `encode`, with control tokens by their names."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def as_plain_text(self, value: Any) -> Any:
        """Mark the control tokens typed in a JSON value, so that `encode` spells them out."""
        if isinstance(value, str):
            # Every control token that starts in a match gets its own wedge on a later round.
            while self._has_control(value):
                value = self._control_names.sub(lambda m: m[0][0] + self._wedge + m[0][1:], value)
            return value
        if isinstance(value, dict):
            return {
                self.as_plain_text(key): self.as_plain_text(item) for key, item in value.items()
            }
        return [self.as_plain_text(item) for item in value] if isinstance(value, list) else value

    def describe(
        self, token: int, logprob: float, top: Iterable[tuple[int, float]] = ()
    ) -> TokenLogprob:
        data = self.bytes[token]
        text = self._controls.get(token) or data.decode(errors="backslashreplace")
        return TokenLogprob(token, text, data, logprob, tuple(self.describe(*pair) for pair in top))

    def disguised(self, text: str, marker: str) -> str:
        """Hides a marker from a template that would cut the text there. `encode` restores it."""
        return text.replace(marker, marker[0] + self._wedge + marker[1:])

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokenizer = self._wedge_remover if self._has_wedge(text) else self._tokenizer
        encode = tokenizer.encode_batch_fast  # unlike `encode`, this releases the GIL
        ids: list[int] = encode([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _encode_by_model(self, text: str) -> list[int]:
        """Uses the model's code, unless that gives a token that has no embedding."""
        assert self._own_encode
        ids = self._own_encode(text)
        return ids if max(ids, default=0) < self.size else self._encode(text)

    def _matching(self, pattern: str, in_symbols: bool) -> frozenset[int]:
        """Returns the tokens in whose symbols, or else in whose bytes, the pattern is found."""
        texts = self.symbols if in_symbols else (data.decode("latin-1") for data in self.bytes)
        search = re.compile(pattern).search
        return frozenset(token for token, text in enumerate(texts) if search(text))

    def _has_control(self, text: str) -> bool:
        return any(len(match[0]) > 1 for match in self._control_names.finditer(text))

    def _has_wedge(self, text: str) -> bool:
        return not text.isascii() and self._wedge in text

    @cached_property
    def _wedge_remover(self) -> Tokenizer:
        """Control tokens are found before normalising, when a wedge still splits the typed ones."""
        spec = json.loads(self._tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        remove = {"type": "Replace", "pattern": {"String": self._wedge}, "content": ""}
        steps = [remove, *filter(None, [spec["normalizer"]])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        if spec["model"]["type"] == "Unigram":
            # It would find a typed control token in its vocabulary, so no piece may hold one.
            starts = (f"{re.escape(n[0])}(?={re.escape(n[1:])})" for n in self._controls.values())
            cut = {"type": "Split", "pattern": {"Regex": "|".join(starts)}, "invert": False}
            steps = [*filter(None, [spec["pre_tokenizer"]]), cut | {"behavior": "Isolated"}]
            spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        return Tokenizer.from_str(json.dumps(spec))

    def _spell(self, token: int, added: Any) -> bytes:
        name = self._tokenizer.id_to_token(token)
        if name is None or token in self._controls:
            return b""
        if added:  # SentencePiece's space stands for itself in a tag, as in DeepSeek's
            return str(name if re.fullmatch("<.*>", name) else name.replace("\u2581", " ")).encode()
        if self.guidance.is_special_token(token):
            # llguidance marks its special tokens with a first byte of 0xFF, and drops that byte.
            return b"\xff" + self.guidance.decode_bytes([token]) * (name not in ("\xff", "<0xFF>"))
        return self.guidance.decode_bytes([token])
