"""What is decided about ranks without any: messages, stages, budgets and refusals."""

import errno
import json
import os
from itertools import combinations, pairwise

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from mlx_lm.utils import load_model

from stepfuse import Config, ConfigError, ModelError
from stepfuse.actors.models.preflight import check_before_loading
from stepfuse.runtime.distributed import group, wire
from stepfuse.runtime.distributed.launcher import Launch, check_distributed, describe_wait
from stepfuse.runtime.loading.rank_assembly import counted_layers
from stepfuse.runtime.models.layer_graph import LayerGraph, trace_layers
from stepfuse.runtime.models.stages import share_out

INTEGERS = st.integers(-(2**31), 2**31 - 1)
ARRAYS = arrays.arrays(np.int32, arrays.array_shapes(max_dims=2, min_side=0, max_side=20))
BODIES = st.recursive(st.none() | INTEGERS | ARRAYS, st.lists, max_leaves=8)


@given(BODIES)
def test_a_message_arrives_as_it_was_sent(body):
    tensor = mx.zeros((3, 2), mx.bfloat16)
    ints = wire.encode(wire.Message(wire.Kind.FORWARD, body, (tensor,)))
    assert (ints.dtype, len(ints)) == (np.int32, wire.FRAME + ints[0])
    kind, got, forms = wire.decode(ints)
    assert (kind, forms) == (wire.Kind.FORWARD, [([3, 2], mx.bfloat16)])
    np.testing.assert_equal(got, body)


@pytest.mark.parametrize("body", ["text", b"bytes", 0.5, {1: 2}, np.ones(2), object()])
def test_only_integers_can_be_sent(body):
    with pytest.raises(TypeError):
        wire.encode(wire.Message(wire.Kind.FORWARD, [body]))


def graph_of(sizes, borders, other):
    return LayerGraph(borders, 0, 0, [None] * len(sizes), sizes, other, 500, False)


def test_a_rank_with_more_memory_gets_more_layers():
    graph = graph_of([10] * 12, list(range(1, 12)), other=20)
    assert list(map(len, share_out(graph, [100, 100], 0))) == [5, 7]
    assert list(map(len, share_out(graph, [100, 100], 40))) == [3, 9]
    assert list(map(len, share_out(graph, [400, 200, 100], 0))) == [6, 4, 2]


@given(st.data())
def test_no_other_stages_leave_the_fullest_rank_emptier(data):
    sizes = data.draw(st.lists(st.integers(1, 50), min_size=2, max_size=8))
    borders = sorted(data.draw(st.sets(st.integers(1, len(sizes) - 1), min_size=1)))
    memory = data.draw(st.lists(st.integers(1, 500), min_size=2, max_size=len(borders) + 1))

    def fullest(cuts):
        held = [sum(sizes[first:end]) for first, end in pairwise([0, *cuts, len(sizes)])]
        return max(np.add(held, [12] + [0] * len(cuts)) / memory)

    stages = share_out(graph_of(sizes, borders, other=7), memory, beside_first=5)
    assert [at for stage in stages for at in stage] == list(range(len(sizes)))
    cuts = [stage.start for stage in stages[1:]]
    assert set(cuts) <= set(borders)
    assert fullest(cuts) == min(map(fullest, combinations(borders, len(cuts))))


def test_no_stage_begins_between_a_layer_and_the_one_whose_kv_it_reads(tiny):
    kinds = ["sliding_attention", "full_attention"] * 3
    folder = tiny("shared layers", num_hidden_layers=6, layer_types=kinds)
    assert trace_layers(load_model(folder, lazy=True)[0]).borders == [1, 2]


@given(
    st.lists(st.tuples(st.integers(1, 10**4), *[st.integers(0, 40)] * 2), min_size=2, max_size=4),
    st.tuples(*[st.integers(0, 10**4)] * 2),
)
def test_kv_that_fits_the_counted_budget_fits_every_rank(ranks, layer_bytes):
    limit, counted = counted_layers(ranks)
    assert limit == min(budget for budget, *_ in ranks)
    for budget, *layers in ranks:
        assert np.dot(layers, layer_bytes) * limit <= np.dot(counted, layer_bytes) * budget


def test_a_rank_with_twice_the_layers_and_twice_the_memory_costs_no_context():
    assert counted_layers([[1000, 10], [2000, 20]]) == (1000, [10])


RING = {"MLX_RANK": "0", "MLX_HOSTFILE": "hosts.json"}
NCCL = {"MLX_RANK": "0", "NCCL_HOST_IP": "127.0.0.1"}
LOCAL, TENSOR = {"distributed.local_ranks": 2}, {"distributed.mode": "tensor"}


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        ({}, TENSOR, "needs ranks: set distributed.local_ranks .* or start .* mlx.launch"),
        (RING, LOCAL, "local_ranks can't be set under mlx.launch"),
        (NCCL, {"distributed.mode": "pipeline"}, 'on NCCL.*--backend ring, or the mode "tensor"'),
        ({"OMPI_COMM_WORLD_RANK": "0"}, TENSOR, "MPI isn't supported; use .* ring"),
        (RING | {"MLX_RANK": "1"}, TENSOR, "only rank 0 can open a runtime"),
        ({}, LOCAL | {"models.other.id": "a/b"}, "models. can't be used with .distributed"),
        ({}, LOCAL | {"memory.prefix_cache_dir": "kv"}, "prefix_cache_dir can't be used with"),
        ({}, LOCAL | {"composition.draft.method": "mtp"}, "a draft head can't .* a draft model"),
    ],
)
def test_what_ranks_cannot_do_is_refused_before_any_starts(
    monkeypatch, environment, settings, message
):
    monkeypatch.setattr(os, "environ", os.environ | environment)
    with pytest.raises(ConfigError, match=message):
        check_before_loading(Config.from_dict({"model": {"id": "a/b"}}, settings))


def test_one_local_rank_is_one_process_with_every_feature():
    settings = TENSOR | {"distributed.local_ranks": 1, "models.other.id": "a/b"}
    check_before_loading(config := Config.from_dict({"model": {"id": "a/b"}}, settings))
    assert config.distributed.split is None


def test_a_backend_that_this_build_lacks_is_refused():
    backend = next(name for name in ("nccl", "jaccl") if not mx.distributed.is_available(name))
    with pytest.raises(ConfigError, match=f"no {backend} backend; use mlx.launch --backend ring"):
        group.join(Launch(backend, 0))


HOSTS = [["127.0.0.1:7000"], ["127.0.0.1:7001"], ["127.0.0.1:7002"]]


@pytest.fixture
def host_file(tmp_path, monkeypatch):
    (file := tmp_path / "hosts.json").write_text(json.dumps(HOSTS))
    monkeypatch.setenv("MLX_HOSTFILE", str(file))
    return file


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ([{"ssh": "first", "ips": ["127.0.0.1"]}] * 2, "hosts.json must be .* mlx.launch"),
        ([["127.0.0.1"]] * 2, "hosts.json must be .*:32323"),
        (HOSTS[:1], "needs two ranks or more"),
        (HOSTS[:2], "MLX_RANK is 2, and .*hosts.json has the ranks 0 to 1"),
    ],
)
def test_a_wrong_host_file_is_named(host_file, hosts, message):
    host_file.write_text(json.dumps(hosts))
    with pytest.raises(ConfigError, match=message):
        group.join(Launch("ring", 2))


def test_only_the_last_rank_says_that_it_gives_up_early(host_file):
    *others, last = (describe_wait(Launch("ring", rank), 3600) for rank in range(3))
    assert all(each.endswith("(3600) at most; start rank 2 last") for each in others)
    assert "rank 0 at 127.0.0.1:7000, for about 30 seconds" in last


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ("connect", "reach rank 0 at 127.0.0.1:7000 .*refused.* Start rank 2 after the others"),
        ("bind socket", "rank 2 can't listen at 127.0.0.1:7002"),
    ],
)
def test_a_failure_to_join_has_the_address(monkeypatch, said, message):
    def fail(**_):
        raise RuntimeError(f"[ring] Couldn't {said} (error: {errno.ECONNREFUSED})")

    monkeypatch.setattr(mx.distributed, "init", fail)
    with pytest.raises(ModelError, match=message):
        group.join_ring(HOSTS, 2)


@pytest.mark.parametrize(("environment", "settings"), [(RING, {}), (RING, TENSOR), ({}, {})])
def test_a_rank_with_no_mode_warns(monkeypatch, caplog, environment, settings):
    monkeypatch.setattr(os, "environ", os.environ | environment)
    check_distributed(Config.from_dict({}, settings))
    assert ("distributed.mode is not" in caplog.text) == bool(environment and not settings)
