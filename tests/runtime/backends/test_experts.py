"""Each backend's experts against float64, in every format and with every activation."""

from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from stepfuse.runtime.backends.cuda.experts import KernelExperts
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.portable.experts import GatheredExperts
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.models.projections import Projector
from support.engines import ON_CUDA, needs_cuda
from support.experts import CASES, check

NATIVE = current_backend()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_portable(case):
    if ON_CUDA and case[2]:
        pytest.skip("MLX takes minutes to build its quantised products there")
    check(Backend(NATIVE.device), mx.float32, GatheredExperts, *case)


@pytest.mark.parametrize(
    ("device", "experts", "pairs"),
    [("cuda", 32, 256), ("cuda", 128, 1024), ("cuda", 4, 64), ("metal", 128, 64)],
)
def test_pairs_are_sorted_once_each_expert_gets_enough(device, experts, pairs):
    layer = Projector(mx.float32, Backend(DEVICES[device])).experts(SwitchGLU(8, 8, experts))
    for count in (pairs - 1, pairs):
        with mock.patch.object(mx, "gather_mm", wraps=mx.gather_mm) as product:
            layer(mx.zeros((count, 8)), mx.zeros((count, 1), mx.uint32))
        assert product.call_args.kwargs["sorted_indices"] == (count == pairs)


@needs_cuda
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_cudas_kernels(case):
    check(NATIVE.direct(), mx.bfloat16, KernelExperts, *case)
