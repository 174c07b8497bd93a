"""Each pair of features acts in one batch and gives the plain solo run's output, or is refused."""

import os
from collections import defaultdict
from pathlib import Path

import pytest
from msgspec.structs import replace

from stepfuse import ConfigError, GenerationError, ModelError, RequestError
from stepfuse.actors.grammar.matcher import Matcher
from stepfuse.actors.inputs import processor
from stepfuse.actors.proposers.echo import EchoProposer
from stepfuse.config.settings import CompositionSettings, DraftSettings, KVSettings
from stepfuse.runtime.cache.states import StateSlot
from stepfuse.runtime.engine import samples, worker
from support import pairs
from support.engines import ON_CPU, ON_CUDA
from support.matrix import LEFT_TO_CHANCE, Matrix
from support.pairs import AUTOMATIC, FACTORS, FEATURES, FIELDS, IDLE, NEEDS, REFUSED, features
from support.serving import opened

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("short_hits")]
BATCHES = pairs.batches()
PAGE = Path(__file__).parents[1] / "docs/composition.md"
# On CUDA one kernel samples every row in one way, and `quantize` is left off.
CANNOT_ACT_HERE = {"vector_greedy_sampling", "quantize"} if ON_CUDA else {"graph replay"}
# The work of these is also done unasked: a chunk may end one token early, and only a CPU has
# kernels for every layout of KV.
ALSO_UNASKED = {*AUTOMATIC, "prefill_tail_split", *(() if ON_CPU else ["portable attention"])}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    return Matrix(tmp_path_factory.mktemp("matrix"))


def test_the_cases_have_every_pair_and_every_setting():
    covered = set().union(*(pairs.pairs_in(case) for batch in BATCHES for case in batch))
    assert covered >= set(pairs.all_pairs())
    names = {
        *CompositionSettings.__struct_fields__,
        *KVSettings.__struct_fields__,
        *DraftSettings.__struct_fields__,
    }
    inside = {"preset", "override", "draft", "method", "num_draft_tokens", "mixed_token_budget"}
    assert names - inside <= {*FACTORS, *FEATURES}


def assert_all_acted(cases, activity):
    """And no setting that was off did, which shows that each counter follows its own feature."""
    on = set().union(*map(features, cases))
    idle = on - activity.acted - CANNOT_ACT_HERE
    assert not idle
    unasked = activity.acted.intersection(FEATURES).difference(FIELDS, on, ALSO_UNASKED)
    assert not unasked
    for number, case in enumerate(cases):
        own = (features(case) & set(FIELDS)) - LEFT_TO_CHANCE
        assert activity.by_request[number] & set(FIELDS) == own


@pytest.mark.parametrize(
    "cases", BATCHES, ids=[f"{at} {batch[0]['model']}" for at, batch in enumerate(BATCHES)]
)
async def test_each_feature_acts_and_each_output_equals_its_plain_solo_run(matrix, cases):
    activity = await matrix.check(cases)
    assert activity.counts["batching"]
    assert_all_acted(cases, activity)


def cases_of(model, requests):
    off = dict.fromkeys(FACTORS) | {"model": model}
    return [off | {name: name for name in own} for own in requests]


async def test_a_feature_that_is_on_and_does_nothing_is_noticed(matrix, monkeypatch):
    cases = cases_of("full attention", [["echo"]])
    expected = await matrix.expectations(cases)
    assert_all_acted(cases, await matrix.check(cases, expected))
    monkeypatch.setattr(EchoProposer, "_count", lambda *_: 0)
    activity = await matrix.check(cases, expected)
    with pytest.raises(AssertionError, match="echo"):
        assert_all_acted(cases, activity)


def keep_rejected_kv(patch):
    verify = worker.verify

    def broken(row, *given):
        proposed, outcome = row.proposed, verify(row, *given)
        if outcome.rejected_at < len(proposed):  # the rejected token stands in for the right one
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


def keep_a_wrong_guess(patch):
    accept = worker.ModelWorker.accept

    def broken(own, row, step):
        guessed = row.logits
        accept(own, row, step)
        if guessed and len(step.known) > 1:
            row.sequence.length, row.logits = len(row.sequence.tokens), guessed

    patch.setattr(worker.ModelWorker, "accept", broken)


FAULTS = {
    "the KV's rollback": ("full attention", [["propose"]], keep_rejected_kv),
    "a recurrent state's rollback": ("recurrent", [["propose"]], commit_proposals),
    "the rollback of a forward that ran ahead": (
        "full attention",
        [["grammar_jump", "grammar", "logprobs", "seed"]],
        keep_a_wrong_guess,
    ),
    "the grammar's rollback": (
        "full attention",
        [["grammar", "propose"]],
        lambda patch: patch.setattr(Matcher, "roll_back", lambda _: None),
    ),
    "the masks": ("full attention", [["grammar", "propose"]], use_the_first_mask_throughout),
    "a burst's masks": (
        "full attention",
        [["grammar"]],
        lambda patch: patch.setattr(worker, "renew_masks", lambda _: ()),
    ),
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
    cases = cases_of(model, requests)
    expected = await matrix.expectations(cases)
    # Requests that arrive together may each compute their own KV, which would hide a wrong key.
    await matrix.check(cases, expected, in_turn=True)
    break_it(monkeypatch)
    with pytest.raises((AssertionError, GenerationError)):
        await matrix.check(cases, expected, in_turn=True)


@pytest.mark.parametrize("words", REFUSED)
async def test_each_other_pair_is_refused_with_its_reason(matrix, words):
    guesses = {"prediction": "a", "propose": lambda *_: []}
    for pair in REFUSED[words][1]:
        on = {*pair, *(needed[0] for name in pair for needed in NEEDS.get(name, ()))}
        model = next((name for name in pair if FEATURES[name] == "model"), "recurrent")
        request = replace(matrix.request(on, 0), **{k: v for k, v in guesses.items() if k in on})
        with pytest.raises((ConfigError, ModelError, RequestError), match=words):
            async with opened(matrix.model(model), matrix.settings(model, on)) as runtime:
                await runtime.generate(request)


def by_reason(reasons):
    """Yields a table's rows. Features that are kept from the same others share one."""
    others = defaultdict(list)
    for (one, other), reason in reasons.items():
        others[reason, one].append(other)
    ones = defaultdict(list)
    for (reason, one), own in others.items():
        ones[reason, ", ".join(own)].append(one)
    for (reason, own), names in ones.items():
        yield f"| {', '.join(names)} | {own} | {reason} |"


def grid(marks):
    cases, names = [features(case) for batch in BATCHES for case in batch], list(FEATURES)

    def cell(one, other):
        if mark := marks.get((one, other)) or marks.get((other, one)):
            return mark
        if FEATURES[one] == FEATURES[other]:
            return ""
        assert any({one, other} <= case for case in cases), (one, other)
        return "✓"

    yield f"| | {' | '.join(map(str, range(1, len(names))))} |"
    yield "|---" * len(names) + "|"
    for at, name in enumerate(names):
        yield f"| {at + 1}. {name} | {' | '.join(cell(name, o) for o in names[:at])} |"
    yield from ("", f"That takes {len(BATCHES)} runs.")


def test_the_manual_has_these_tables():
    """`just matrix` rewrites them."""
    refused = {pair: reason for reason, own in REFUSED.values() for pair in own}
    idle = {pair: reason for reason, own in IDLE.items() for pair in own}
    heading = ["| This | With this | Why |", "|---|---|---|"]
    tables = {
        "refused": [*heading, *by_reason(refused)],
        "idle": [*heading, *by_reason(idle)],
        "grid": list(grid(dict.fromkeys(idle, "·") | dict.fromkeys(refused, "✗"))),
    }
    for name, lines in tables.items():
        before, table, after = PAGE.read_text().split(mark := f"<!-- {name} -->\n")
        if os.environ.get("STEPFUSE_REWRITE_DOCS"):
            table = "\n".join(lines) + "\n"
            PAGE.write_text(mark.join([before, table, after]))
        assert table.splitlines() == lines
