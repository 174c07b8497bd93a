"""Each pair of features gives the plain solo run's output in one batch, or is refused."""

import os
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from stepfuse import ConfigError, GenerationError, RequestError
from stepfuse.actors.grammar.matcher import Matcher
from stepfuse.actors.inputs import processor
from stepfuse.config.settings import CompositionSettings, DraftSettings, KVSettings
from stepfuse.runtime.cache.states import StateSlot
from stepfuse.runtime.engine import samples, worker
from support import pairs
from support.matrix import Matrix
from support.pairs import FACTORS, FEATURES, NEEDS, REFUSED, features
from support.serving import opened

pytestmark = pytest.mark.anyio
BATCHES = pairs.batches()
PAGE = Path(__file__).parents[1] / "docs/composition.md"


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    return Matrix(tmp_path_factory.mktemp("matrix"))


def test_the_cases_have_every_pair_and_every_setting():
    covered = set().union(*(pairs.pairs_in(case) for batch in BATCHES for case in batch))
    assert covered == set(pairs.all_pairs())
    assert features(BATCHES[3][0]) >= {factor for factor in FACTORS if factor in FEATURES} - {
        "draft"
    }
    names = {
        *CompositionSettings.__struct_fields__,
        *KVSettings.__struct_fields__,
        *DraftSettings.__struct_fields__,
    }
    inside = {"preset", "override", "method", "adaptive", "num_draft_tokens", "mixed_token_budget"}
    assert names - inside <= {*FACTORS, *FEATURES}


@pytest.mark.parametrize("number", range(len(BATCHES)))
async def test_each_output_equals_its_plain_solo_run(matrix, number):
    cases = BATCHES[number]
    runtime = await matrix.check(cases)
    load, metrics = runtime.batch.stats, runtime.batch.metrics
    assert max(len(shares) for _, shares, _ in metrics.recent) > 1
    assert bool(load.preemptions) == bool(cases[0]["preemption"])
    assert load.draft_forwards or cases[0]["draft"] != "draft"


def keep_rejected_kv(patch):
    verify = worker.verify

    def broken(row, *given):
        proposed, outcome = row.proposed, verify(row, *given)
        if outcome.rejected:  # the rejected token stands in for the right one
            row.sequence.tokens.append(proposed[outcome.rejected_at])
            row.sequence.length += 1
        return outcome

    patch.setattr(worker, "verify", broken)


def commit_proposals(patch):
    advance = StateSlot.advance

    def broken(slot, start, end, settled):
        slot.floor = min(slot.floor, start)
        return advance(slot, start, end, end)

    patch.setattr(StateSlot, "advance", broken)
    patch.setattr(StateSlot, "rewind", lambda _, length: length)


def use_the_first_mask_throughout(patch):
    draws = samples._draws
    patch.setattr(
        samples, "_draws", lambda row: [replace(d, mask=draws(row)[0].mask) for d in draws(row)]
    )


def share_one_scope(patch):
    openings = processor.open_messages
    patch.setattr(
        processor, "open_messages", lambda *given: [replace(o, scope="") for o in openings(*given)]
    )


FAULTS = {
    "the KV's rollback": ("full attention", [["propose"]], keep_rejected_kv),
    "a recurrent state's rollback": (
        "hybrid",
        [["propose"]],
        commit_proposals,
    ),
    "the grammar's rollback": (
        "full attention",
        [["grammar", "propose"]],
        lambda patch: patch.setattr(Matcher, "roll_back", lambda _: None),
    ),
    "the masks": ("full attention", [["grammar", "propose"]], use_the_first_mask_throughout),
    "the adapter in the cache key": (
        "full attention",
        [[], ["adapter"], ["adapter"]],
        share_one_scope,
    ),
    "the image in the cache key": (
        "vision",
        [["image", "logprobs"]] * 2,
        lambda patch: patch.setattr(worker, "stamp", lambda *_: None),
    ),
}


@pytest.mark.parametrize("fault", list(FAULTS))
async def test_a_fault_made_on_purpose_is_noticed(matrix, monkeypatch, fault):
    model, requests, break_it = FAULTS[fault]
    off = dict.fromkeys(FACTORS) | {"model": model}
    cases = [off | {name: name for name in own} for own in requests]
    # Requests that arrive together may each compute their own KV, which would hide a wrong key.
    await matrix.check(cases, in_turn=True)
    with pytest.raises((AssertionError, GenerationError)):
        await matrix.check(cases, before=lambda: break_it(monkeypatch), in_turn=True)


async def refusal(matrix, model, feature):
    on = {feature, *NEEDS.get(feature, [])[:1]} - {"vision"}
    settings = matrix.settings(model, on)
    request = matrix.request(on, 0)
    guesses = {"prediction": "a", "propose": lambda *_: []}
    with pytest.raises((ConfigError, RequestError)) as refused:
        async with opened(matrix.model(model), settings) as runtime:
            await runtime.generate(
                replace(request, **{k: v for k, v in guesses.items() if k in on})
            )
    reason = re.split("can't be used: |can't be taken: |is not supported by ", str(refused.value))[
        1
    ]
    return re.sub(r"^\w+ models are", "this model is", reason.replace(", which", ""))


async def test_the_manual_has_this_table_and_the_product_s_reasons(matrix):
    """`just matrix` rewrites it."""
    reasons = {(m, f): await refusal(matrix, m, f) for m, own in REFUSED.items() for f in own}
    letters = dict(zip(dict.fromkeys(reasons.values()), "abcdefghijklmnop", strict=False))
    cases, names = [features(case) for batch in BATCHES for case in batch], list(FEATURES)

    def cell(one, other):
        if (other, one) in reasons:
            return letters[reasons[other, one]]
        if FEATURES[one] == FEATURES[other]:
            return ""
        assert any({one, other} <= case for case in cases), (one, other)
        return "✓"

    lines = [f"| | {' | '.join(map(str, range(1, len(names))))} |", "|---" * len(names) + "|"]
    for at, name in enumerate(names):
        lines.append(f"| {at + 1}. {name} | {' | '.join(cell(name, o) for o in names[:at])} |")
    lines += ["", f"That takes {len(cases)} requests in {len(BATCHES)} batches.", ""]
    lines += ["| Refused | Because |", "|---|---|"]
    lines += [f"| {letter} | {reason} |" for reason, letter in letters.items()]
    before, table, after = PAGE.read_text().split("<!-- matrix -->\n")
    if os.environ.get("STEPFUSE_REWRITE_DOCS"):
        table = "\n".join(lines) + "\n"
        PAGE.write_text("<!-- matrix -->\n".join([before, table, after]))
    assert table.splitlines() == lines
