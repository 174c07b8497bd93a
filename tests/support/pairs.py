"""Cases that together have every pair of values which can go together. No product code here."""

import random
from itertools import combinations

# A value of None is a feature that is off. All other values are unique among the factors.
SETTINGS = {
    "model": ["full attention", "sliding window", "hybrid", "vision", "block diffusion", "masked"],
    "kv": [None, "kv 8", "kv 4", "kv config", "turbo_quant"],
    "draft": [None, "draft", "adaptive draft"],
    "path": [None, "portable attention", "quantize"],
} | {
    name: [None, name]
    for name in (
        *("greedy_draft", "quantized_kv_start", "fused_sdpa", "paged_kv", "max_rows"),
        *("mixed_prefill", "prefill_tail_split", "vector_greedy_sampling", "compiled_decode"),
        *("grammar_jump", "grammar_proposals", "fill", "echo", "preemption", "prefix_cache_dir"),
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
    "greedy_draft": ["draft", "adaptive draft"],
    "quantized_kv_start": SETTINGS["kv"][1:],
    "fused_sdpa": SETTINGS["kv"][1:],
    "fill rules": ["fill"],
    "image": ["vision", "hybrid"],
}
_CODECS = [*SETTINGS["kv"][1:], "fused_sdpa", "quantized_kv_start"]
_NEXT_TOKEN = [
    *("draft", "adaptive draft", "greedy_draft", "echo", "grammar_proposals", "compiled_decode"),
    *("prefill_tail_split", "quantized_kv_start", "prediction", "propose"),
]
REFUSED = {
    "full attention": ["image"],
    "sliding window": ["image"],
    "block diffusion": [*_NEXT_TOKEN, "image"],
    "masked": list(dict.fromkeys([*_NEXT_TOKEN, *_CODECS, "prefix_cache_dir", "image"])),
}
"""Each of these must be refused by the product, which gives the reason."""


def features(case):
    return {value for value in case.values() if value}


def is_possible(case):
    """Whether a case, which may lack some factors, can be completed."""
    if "model" not in case:
        return any(is_possible(case | {"model": model}) for model in SETTINGS["model"])
    on = features(case)
    open_needs = (needed for name, needed in NEEDS.items() if name in on)
    return not on.intersection(REFUSED.get(case["model"], ())) and all(
        case.get(FEATURES[needed[0]], needed[0]) in needed for needed in open_needs
    )


def pairs_in(case):
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def all_pairs():
    values = [(factor, value) for factor, own in FACTORS.items() for value in own]
    pairs = (pair for pair in combinations(values, 2) if pair[0][0] != pair[1][0])
    return [frozenset(pair) for pair in pairs if is_possible(dict(pair))]


def everything(model):
    case = {"model": model}
    for factor, values in list(FACTORS.items())[1:]:
        case[factor] = next(v for v in reversed(values) if is_possible(case | {factor: v}))
    return case


def batches(requests=5):
    """Lists of cases that share their settings. The first ones begin with everything on."""
    draw, ordered = random.Random(0), all_pairs()
    missing = set(ordered)

    def completed(case):
        for factor in draw.sample(list(FACTORS), len(FACTORS)):
            if factor not in case:
                values = [v for v in FACTORS[factor] if is_possible(case | {factor: v})]
                draw.shuffle(values)
                gains = [
                    sum(frozenset([(factor, v), o]) in missing for o in case.items())
                    for v in values
                ]
                case = case | {factor: values[gains.index(max(gains))]}
        missing.difference_update(pairs_in(case))
        return case

    found, starts = [], [everything(model) for model in SETTINGS["model"]]
    while starts or missing:
        first = completed(
            starts.pop(0) if starts else dict(next(p for p in ordered if p in missing))
        )
        settings = {factor: first[factor] for factor in SETTINGS}
        found.append([first, *(completed(settings) for _ in range(requests - 1))])
    return found
