"""What a trace records and where it puts its tensors, and attention's plan. None needs a GPU."""

from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepfuse.config.presets import Composition
from stepfuse.runtime.backends.attention import PoolRows
from stepfuse.runtime.backends.cuda import attention_plan
from stepfuse.runtime.backends.cuda.backend import DirectBackend
from stepfuse.runtime.backends.cuda.graphs import CudaGraphs
from stepfuse.runtime.backends.cuda.sampling import ReplayedSampler
from stepfuse.runtime.backends.cuda.segments import DeviceSegments
from stepfuse.runtime.backends.cuda.tracing import Trace, Traced
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.backends.replay import padded_size, padded_sizes
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache.hidden import hidden_spec
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.loading import placement, probe, replaying
from stepfuse.runtime.models.forward import ForwardBatch
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.lora import read_lora
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.models.replayed import ReplayedForward, _Size
from stepfuse.runtime.models.stored import StoredModel
from stepfuse.runtime.sampling.arrays import NextTokens, Verification
from stepfuse.runtime.sampling.sampler import SamplingBatch
from support.adapters import write_adapter
from support.heads import CASES


@given(st.lists(st.tuples(st.integers(1, 600), st.lists(st.integers(0, 40), max_size=3))))
def test_no_tensor_is_overwritten_before_its_last_use(operations):
    trace, tensors, last_use = Trace(), [], {}
    for now, (size, reads) in enumerate(operations):
        used = [at for at in reads if at < now]
        last_use |= dict.fromkeys([*used, now], now)
        views = [tensors[at].reshape(1, -1) for at in used]
        tensors += trace.record(None, views, [((size,), mx.float32)])
    total = trace.lay_out(tensors[:1])
    last_use[0] = len(operations)
    spans = [(x.storage.offset, x.storage.offset + 4 * len(x)) for x in tensors]
    assert all(start % 256 == 0 and end <= total for start, end in spans)
    for early, late in combinations(range(len(tensors)), 2):
        overlap = spans[early][0] < spans[late][1] and spans[late][0] < spans[early][1]
        assert not overlap or last_use[early] < late


def test_a_chain_needs_room_for_two_tensors():
    trace = Trace()
    (x,) = trace.record(None, [], [((4, 64), mx.float32)])
    for _ in range(50):
        x = x * 2
    assert trace.lay_out([x]) == 2 * 1024


@pytest.mark.parametrize(
    "operation",
    [mx.sigmoid, lambda x: mx.ones((4, 4)) @ x, lambda x: x[:, 1], lambda x: x + mx.arange(64)],
)
def test_an_operation_with_no_kernel_is_refused(operation):
    trace = Trace()
    with pytest.raises((TypeError, ValueError)):
        operation(Traced(trace, trace.ints, 0, (4, 64), mx.float32))
    assert not trace.operations


class Tracing(CudaGraphs):
    """Traces each call, and stops where a GPU would be needed."""

    def __init__(self):
        self.traces = {}

    def capture(self, calls):
        for call in calls:
            trace = self.traces[call.key] = Trace()
            call.function(Traced(trace, trace.ints, 0, (self.most_ints,), mx.int32))

    def forget(self, keys=None):
        pass


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("kind", ["qwen2", "gemma3", "granite experts", "hybrid", "sinks"])
def test_a_fused_decoder_needs_no_operation_of_mlxs(tiny, tmp_path, kind, bits):
    model = Model(StoredModel(tiny(kind, bits=bits), "float32", current_backend()))
    model.dtype, backend = mx.bfloat16, DirectBackend(DEVICES["cuda"])
    layers = [spec._replace(dtype=mx.bfloat16) for spec in model.survey.layers]
    network, loras = model.network(backend)
    backends = backend.attention(), backend.mixers(mx.bfloat16)
    packed, graphs = PackedForward(network, layers, backends, False, loras), Tracing()
    formats = [[DeviceSegments(spec, 1, True)] for spec in packed.groups]
    forward = ReplayedForward(graphs, packed, network, loras, formats, (72, 100))
    forward.prepare()
    plain = dict(graphs.traces)
    adapter, _ = write_adapter(tmp_path, tiny(kind), 0, ("o_proj", "mlp.up_proj"))
    loras.keep([read_lora("test", adapter, loras.shapes)])
    forward.follow_adapters()
    while forward.due:
        forward.capture_next()
    assert len(graphs.traces) - len(plain) == len(padded_sizes(72)) + 1, "the largest has two"
    largest, *_ = plain.values()
    kernels = Counter(each.launch.kernel.name for each in largest.operations if each.launch)
    assert kernels["store"] == kernels["attend_long"] == len(model.survey.attention)


@pytest.fixture
def on_cuda(headed, monkeypatch):
    """Returns a model and its head as they are loaded for CUDA's kernels."""
    monkeypatch.setattr(probe, "fault", lambda *_: None)

    def load(name):
        source = StoredModel(headed(name).model, "float32", current_backend())
        head, model = StoredHead(headed(name).head, CASES[name].method, source), Model(source)
        model.dtype = head.dtype = mx.bfloat16
        layers = [spec._replace(dtype=mx.bfloat16) for spec in model.survey.layers]
        model.survey, backend = SimpleNamespace(layers=layers), DirectBackend(DEVICES["cuda"])
        return placement.packed(model, layers, Composition(), backend, None, head)

    return load


@pytest.mark.parametrize("name", ["qwen3.5 experts", "eagle3", "dflash with a window"])
def test_nor_does_a_draft_head_or_the_forward_that_feeds_it(on_cuda, name):
    target, graphs, kernels = on_cuda(name), Tracing(), []
    for loaded in (target, target.head):
        graphs.traces.clear()
        replaying._forward(graphs, loaded, Composition(), (72, 100)).try_capturing()
        for trace in graphs.traces.values():
            kernels.append({each.launch.kernel.name for each in trace.operations if each.launch})
    records, _, drafts, fills, _ = kernels
    assert "copy_in" in records
    assert "attend" in drafts
    assert {"copy_out", "store", "attend"} & fills == {"copy_out", "store"}


def test_the_devices_choices_give_the_integers_of_rows_that_have_moved_on(on_cuda):
    head, graphs, turns = on_cuda("eagle3").head, Tracing(), 3
    sampler = ReplayedSampler(graphs, mx.bfloat16, (500, 500))
    forward = replaying._forward(graphs, head, Composition(), (72, 100), sampler)
    forward.prepare()
    kv, hidden = (
        DeviceSegments(spec, 1, True)
        for spec in (*head.forward.groups, hidden_spec(64, mx.bfloat16))
    )
    kv.addresses = hidden.addresses = (np.arange(20, dtype=np.uint64) + 1) * 3 * 2**30
    ones, tables = np.ones(8, int), np.arange(16).reshape(8, 2)
    keys = np.arange(8 * 99 * 2, dtype=np.uint32).reshape(8, 99, 2)

    def call(starts, follows):
        def rows(tensors, positions):
            return [PoolRows(tensors, 16, np.arange(8), positions, ones, tables, 2 * ones)]

        batch = ForwardBatch([], ones, starts, ones, [rows(kv, starts)], {}, None, None, [], None)
        batch = batch._replace(reads=rows(hidden, starts), writes=rows(hidden, starts + 1))
        own = keys[np.arange(8)[:, None], starts[:, None] + np.arange(2 + turns)]
        sampling = SamplingBatch(np.ones((8, 4)), own if follows else own[:, 0], [None] * 8, {})
        requests = sampler.requests(sampling._replace(follows=follows), 8)
        return forward._call(
            batch._replace(follows=follows), NextTokens([7] * 8), _Size(8), requests, turns
        )

    starts, accepted = np.arange(8) + 10, np.arange(8) % 3
    first = call(starts, Verification(None, 3 * np.arange(8), np.ones((8, 2), int)))
    ints, choices = first.ints[0].copy(), first.choices
    assert first.key in graphs.traces
    assert ints[choices.tokens].tolist() == [7] * 8
    for turn in range(turns):
        ints[choices.places] = choices.values[
            range(len(choices.rows)), accepted[choices.rows] + turn
        ]
        assert (ints == call(starts + accepted + turn, None).ints[0]).all()


def test_every_size_has_a_graph_that_wastes_little():
    sizes = padded_sizes(2304)
    assert len(sizes) < 50
    for size in range(1, 2305):
        assert padded_size(size) in sizes
        assert size <= padded_size(size) <= max(size + 7, size * 1.25)


ROWS = st.lists(
    st.tuples(st.sampled_from([0, 5, 700, 130_000]), st.sampled_from([1, 1, 5, 17, 90, 900])),
    min_size=1,
    max_size=40,
)
SPECS = [
    AttentionSpec(32, 8, 128, 128, mx.bfloat16, None),
    AttentionSpec(9, 3, 256, 256, mx.bfloat16, 1024),
    AttentionSpec(128, 1, 576, 512, mx.bfloat16, None, latent=True),
]


@given(ROWS, st.sampled_from(SPECS))
def test_a_plan_gives_each_row_its_own_items_and_parts_within_the_bounds(rows, spec):
    starts, sizes = np.array(rows).T
    counts, tokens, group = (
        -(-(starts + sizes) // 4096),
        sizes.sum() + 3,
        spec.heads // spec.kv_heads,
    )
    tables = np.arange(len(rows) * 33).reshape(-1, 33)
    addresses = np.arange(tables.size, dtype=np.uint64) + 2**40
    tensors, firsts = SimpleNamespace(addresses=addresses), sizes.cumsum() - sizes
    pools = [
        PoolRows(tensors, 4096, *(x[half::2] for x in (firsts, starts, sizes, tables, counts)))
        for half in (0, 1)
    ]
    kinds = attention_plan.divisions(spec, tokens)
    plan = attention_plan.plan(spec, pools, tokens, kinds)
    owners, parts, items = plan[4 : 4 + tokens], [set(), set()], [0, 0]
    assert owners.tolist() == [*owners[firsts].repeat(sizes), -1, -1, -1]
    for at, place in enumerate(owners[firsts]):
        *given_row, table, pages, width, splits, item, part, is_long = plan[place : place + 10]
        assert [*given_row, pages, width] == [firsts[at], *rows[at], counts[at], 4096]
        assert (plan[table : table + 2 * pages].view("u8") == addresses[tables[at, :pages]]).all()
        count = -(-sizes[at] * group // kinds[is_long].tile) * splits
        assert plan[plan[2 + is_long] + item :][:count].tolist() == [place] * count
        own = set(range(part, part + sizes[at] * splits))
        assert max(own) < kinds[is_long].most_parts(tokens, group)
        assert not own & parts[is_long]
        parts[is_long] |= own
        items[is_long] += count
    assert plan[:2].tolist() == items
