"""Cases that together have every pair of values which can go together. No product code here."""

import random
from itertools import chain, combinations, product
from math import prod

DENOISERS = ["block diffusion", "masked"]
MODELS = ["full attention", "sliding window", "recurrent", "experts", "latent", "vision"]
MODELS += DENOISERS
CODECS = ["kv 8", "kv 4", "kv config", "turbo_quant"]
HEADS = ["mtp", "eagle3", "dflash"]
DRAFTERS = ["draft model", *HEADS]
RANKS = ["tensor", "pipeline"]
AUTOMATIC = ["bursts", "masked bursts", "graph replay"]
"""No setting turns these off. A case that has one requires it to act."""

# A value of None is a feature that is off. All other values are unique among the factors.
SETTINGS = {
    "model": MODELS,
    "kv": [None, *CODECS],
    "drafter": [None, *DRAFTERS],
    "ranks": [None, *RANKS],
    "path": [None, "portable attention", "quantize"],
} | {
    name: [None, name]
    for name in (
        *("adaptive", "greedy_draft", "quantized_kv_start", "fused_sdpa", "paged_kv", "max_rows"),
        *("mixed_prefill", "prefill_tail_split", "vector_greedy_sampling", "compiled_decode"),
        *("grammar_jump", "grammar_proposals", "fill", "echo", "preemption", "prefix_cache_dir"),
        *("second model", *AUTOMATIC),
    )
}
FIELDS = {
    name: [None, name]
    for name in (
        *("grammar", "tools", "prediction", "propose", "fill rules", "logprobs", "seed"),
        *("penalties", "stop", "n", "adapter", "image", "resume"),
    )
}
FACTORS = SETTINGS | FIELDS
FEATURES = {value: factor for factor, values in FACTORS.items() for value in values if value}

NEEDS = {
    "adaptive": [DRAFTERS],
    "greedy_draft": [DRAFTERS],
    "quantized_kv_start": [CODECS],
    "fused_sdpa": [CODECS, ["portable attention"]],
    "fill rules": [["fill"]],
    "graph replay": [["paged_kv"], ["compiled_decode"]],
}
"""A feature acts only beside one value from each of its lists."""

_SEED = 18
"""Of those that were tried, it takes the fewest batches."""


def _pairs(*groups):
    return list(dict.fromkeys(pair for ones, others in groups for pair in product(ones, others)))


_NEXT_TOKEN = [
    *(*DRAFTERS, "adaptive", "greedy_draft", "echo", "grammar_proposals", "compiled_decode"),
    *("prefill_tail_split", "quantized_kv_start", "prediction", "propose"),
]
REFUSED = {
    "denoises": (
        "a denoiser has no step for one next token",
        _pairs((DENOISERS, _NEXT_TOKEN)),
    ),
    "keeps no KV": (
        "a masked model keeps no KV between steps",
        _pairs((["masked"], [*CODECS, "fused_sdpa", "prefix_cache_dir"])),
    ),
    "text only": (
        "only [some models](models.md#images) take images",
        _pairs((["full attention", "sliding window", "experts", "latent", *DENOISERS], ["image"])),
    ),
    "MTP heads are supported for": (
        "only [some architectures](draft-heads.md#kinds) have that head",
        _pairs((["full attention", "sliding window", "experts", "vision"], ["mtp"])),
    ),
    "distributed": (
        "these need [one process](distributed.md#what-works)",
        _pairs((RANKS, [*HEADS, "image", "prefix_cache_dir", "second model"])),
    ),
    "no way to shard": ("mlx-lm can't shard a denoiser", _pairs((["tensor"], DENOISERS))),
}
"""By some words that the product's error must have: the reason, and the pairs."""

IDLE = {
    "a denoiser's actor makes each of its steps": _pairs((DENOISERS, ["bursts", "masked bursts"])),
    "a masked model reads its whole text in each step": [("masked", "mixed_prefill")],
    "while a masked row has proposals, its actor makes each step": _pairs(
        (["masked bursts"], [*DRAFTERS, "adaptive", "greedy_draft", "grammar_proposals"])
    ),
    "only portable attention reads KV in tiles, and the other kernels always read codes": _pairs(
        (["fused_sdpa"], ["quantize", "graph replay"])
    ),
    "these steps run through MLX": _pairs(
        (["graph replay"], ["latent", *DENOISERS, *RANKS, "turbo_quant", "portable attention"])
    ),
    "experts and quantised weights are replayed only in 16 bits": _pairs(
        (["graph replay"], ["experts", "quantize"])
    ),
}
"""Pairs that may be set together, though one of the two then has nothing to do."""

_APART = {name: set() for name in FEATURES}
for _one, _other in chain(*(own for _, own in REFUSED.values()), *IDLE.values()):
    _APART[_one].add(_other)


def features(case):
    return {value for value in case.values() if value}


def is_possible(case):
    """Whether a case, which may lack some factors, can be completed so that all of it acts."""
    on = features(case)
    if any(_APART[name] & on for name in on):
        return False
    for needed in (MODELS, *(own for name in NEEDS if name in on for own in NEEDS[name])):
        if on.isdisjoint(needed):
            open_values = (value for value in needed if FEATURES[value] not in case)
            return any(is_possible(case | {FEATURES[value]: value}) for value in open_values)
    return True


def pairs_in(case):
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def all_pairs():
    """The hardest to cover come first: those of the factors with the most values."""
    values = [(factor, value) for factor, own in FACTORS.items() for value in own]
    values = [(factor, value) for factor, value in values if value or factor not in AUTOMATIC]
    pairs = [dict(pair) for pair in combinations(values, 2) if pair[0][0] != pair[1][0]]
    random.Random(_SEED).shuffle(pairs)
    pairs.sort(key=lambda pair: -prod(len(FACTORS[factor]) for factor in pair))
    return [frozenset(pair.items()) for pair in pairs if is_possible(pair)]


def batches(requests=3):
    """Lists of cases that share their settings. Each model's first has all that can be on."""
    draw, missing = random.Random(_SEED), dict.fromkeys(all_pairs())

    def completed(case, all_on=False):
        for pair in map(dict, missing):
            agrees = all(case.get(factor, value) == value for factor, value in pair.items())
            if agrees and (all(pair.values()) or not all_on) and is_possible(case | pair):
                case = case | pair
        for factor in (factor for factor in FACTORS if factor not in case):
            values = draw.sample(FACTORS[factor], len(FACTORS[factor]))
            if factor == "ranks":  # they take longer to open
                values.sort(key=bool)
            elif all_on or factor in AUTOMATIC:
                values.sort(key=lambda value: not value)
            case = case | {factor: next(v for v in values if is_possible(case | {factor: v}))}
        for pair in pairs_in(case):
            missing.pop(pair, None)
        return case

    found, models = [], list(MODELS)
    while models or missing:
        first = completed({"model": models.pop(0)}, all_on=True) if models else completed({})
        settings = {factor: first[factor] for factor in SETTINGS}
        found.append([first, *(completed(settings) for _ in range(requests - 1))])
    return found
