"""Rebuilds a tokenizer that is written in Python as one of the `tokenizers` library.

Grammars and the detokenizer need each token's bytes, which only that form gives. One on tiktoken
or SentencePiece is rebuilt with its rules. Of any other, only the vocabulary can be had.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

Added = dict[int, AddedToken]

# An attribute by which each library's object is known.
_TIKTOKEN, _SENTENCEPIECE = "_mergeable_ranks", "serialized_model_proto"
_SPACE = "\u2581"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_BYTE_NAMES: dict[int, str] = bytes_to_unicode()
_NEVER = -1e6  # a Unigram score that no text would choose


def own_tokens(source: Any, text: str) -> list[int]:
    """Encodes with a tokenizer's own code, and puts nothing around the text."""
    if hasattr(source, "backend_tokenizer"):
        return list(source.encode(text, add_special_tokens=False))
    return list(source.convert_tokens_to_ids(source.tokenize(text)))


def has_known_rules(source: Any) -> bool:
    """Whether it is built on a library whose way of cutting a text can be rebuilt."""
    return any(_part(source, name) is not None for name in (_TIKTOKEN, _SENTENCEPIECE))


def converted(source: Any) -> Tokenizer:
    """`source` is a tokenizer of transformers. The result has the same ids for the same bytes."""
    added = _added_tokens(source)
    # What it can't spell says nothing of how its tokens are to be read.
    texts = {text: own_tokens(source, text) for text in ("the boats wait", "café 潮")}
    texts = {text: ids for text, ids in texts.items() if source.unk_token_id not in ids}
    for tokenizer in _candidates(source, added):
        tokenizer.add_tokens(list(added.values()))
        kept_ids = all(tokenizer.token_to_id(token.content) == id for id, token in added.items())
        if kept_ids and all(tokenizer.decode(ids).strip() == text for text, ids in texts.items()):
            tokenizer.post_processor = _frame(source, tokenizer)
            return tokenizer
    raise ValueError(
        f"the bytes of {type(source).__name__}'s tokens can't be worked out; give the model a "
        "tokenizer.json, and take auto_map out of its tokenizer_config.json"
    )


def _candidates(source: Any, added: Added) -> Iterator[Tokenizer]:
    """Each way in which the tokens might be meant, the likeliest first."""
    if encoding := _part(source, _TIKTOKEN):
        yield _from_tiktoken(encoding, added)
        return
    names = _names(source, added)
    if all(isinstance(name, str) for name in names):
        prefixed = names[own_tokens(source, "a")[0]][0] in (_SPACE, " ")
        pieces = [n if id in added else n.replace(" ", _SPACE) for id, n in enumerate(names)]
        processor = _part(source, _SENTENCEPIECE)
        yield _from_pieces(pieces, added, processor, prefixed, source.unk_token_id)
        if _BYTE_NAMES[ord(" ")] in names and " " not in names:  # GPT-2's names for bytes
            yield _byte_level(_longest_match(names, added, None))
    with suppress(UnicodeEncodeError):  # each character stands for one byte
        spelt = [
            name
            if id in added
            else _byte_name(name.encode("latin-1") if isinstance(name, str) else name)
            for id, name in enumerate(names)
        ]
        yield _byte_level(_longest_match(spelt, added, None))


def _names(source: Any, added: Added) -> list[Any]:
    """Each token's name by its id. Some tokenizers name them in bytes."""
    known = {id: name for name, id in source.get_vocab().items()}
    known |= {id: token.content for id, token in added.items()}
    return [known.get(id) or f"<unused {id}>" for id in range(max(known) + 1)]


def _part(source: Any, attribute: str) -> Any:
    """The library object that does a tokenizer's work. Each model keeps it under another name."""
    return next((each for each in vars(source).values() if hasattr(each, attribute)), None)


def _added_tokens(source: Any) -> Added:
    declared = source.added_tokens_decoder
    if encoding := _part(source, _TIKTOKEN):
        names = {id: name for name, id in encoding._special_tokens.items()}
    else:
        names = {id: token.content for id, token in declared.items()}
    return {
        id: AddedToken(name, special=id not in declared or declared[id].special, normalized=False)
        for id, name in sorted(names.items())
    }


def _from_tiktoken(encoding: Any, added: Added) -> Tokenizer:
    ranks = {_byte_name(data): rank for data, rank in encoding._mergeable_ranks.items()}
    merges = generate_merges(ranks, {name: -rank for name, rank in ranks.items()})
    vocabulary = ranks | {token.content: id for id, token in added.items()}
    return _byte_level(models.BPE(vocabulary, merges, ignore_merges=True), encoding._pat_str)


def _byte_name(data: bytes) -> str:
    return data.decode("latin-1").translate(_BYTE_NAMES)


def _byte_level(model: Any, pattern: str | None = None) -> Tokenizer:
    tokenizer = Tokenizer(model)
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _longest_match(names: list[str], added: Added, unknown: int | None) -> Any:
    """A model that spells a text in the fewest tokens."""
    return _unigram(names, [-1.0] * len(names), added, unknown)


def _unigram(names: list[str], scores: list[float], added: Added, unknown: int | None) -> Any:
    vocabulary = [
        (name, _NEVER if id in added or _BYTE_TOKEN.fullmatch(name) else score)
        for id, (name, score) in enumerate(zip(names, scores, strict=True))
    ]
    return models.Unigram(vocabulary, unknown or 0, byte_fallback=True)


def _from_pieces(
    names: list[str], added: Added, processor: Any, prefixed: bool, unknown: int | None
) -> Tokenizer:
    """Tokens as SentencePiece writes them. `processor` is that library's, if it is in use."""
    if processor is None:
        model = _longest_match(names, added, unknown)
    else:
        model = _sentencepiece_model(names, added, processor)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return tokenizer


def _sentencepiece_model(names: list[str], added: Added, processor: Any) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(processor.serialized_model_proto())
    ids = {name: id for id, name in enumerate(names)}
    scores = {p.piece: p.score for p in proto.pieces if p.type == p.NORMAL and p.piece in ids}
    unknown = ids.get(proto.trainer_spec.unk_piece, 0)
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        return _unigram(names, [scores.get(name, 0.0) for name in names], added, unknown)
    merges = generate_merges({name: ids[name] for name in scores}, scores)
    return models.BPE(ids, merges, unk_token=names[unknown], fuse_unk=True, byte_fallback=True)


def _frame(source: Any, tokenizer: Tokenizer) -> Any:
    """Puts what the source puts around a whole text, such as a BOS."""
    bare, framed = own_tokens(source, "a"), [id for id in source.encode("a") if id is not None]
    at = framed.index(bare[0])
    around = [*framed[:at], *framed[at + len(bare) :]]
    # The template's own syntax couldn't hold every token's name.
    single = [f"t{id}" for id in around]
    single.insert(at, "$A")
    specials = [
        {"id": f"t{id}", "ids": [id], "tokens": [tokenizer.id_to_token(id)]} for id in set(around)
    ]
    return processors.TemplateProcessing(single=single, special_tokens=specials)
