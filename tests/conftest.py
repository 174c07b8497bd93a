import gc
import os
from functools import cache, update_wrapper

import pytest
from hypothesis import HealthCheck, settings

from stepfuse.runtime.backends import startup

pytest.register_assert_rewrite("support")

# On CUDA, MLX otherwise rounds float32 products to TF32, and outputs are compared exactly.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
startup.import_mlx_lm()  # first, so that MLX gets the fast BLAS
startup.share_cores = lambda *_: None  # or a test of ranks would leave later tests half the cores

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Workers take whole files in this order. The longest goes first, so that they end together."""
    items.sort(key=lambda item: item.path.name != "test_matrix.py")


def pytest_collection_finish():
    """An engine collects garbage as it closes, and would go through all that has been imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def short_warm_up():
    """Tests open hundreds of engines, and each would build CUDA's kernels for every shape."""
    device = startup.start()._replace(builds_per_shape=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "start", update_wrapper(lambda: device, startup.start.__wrapped__))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a small seeded model."""
    from support.models import write_model

    folders = {}

    def folder(kind="llama", **changes):
        key = repr((kind, changes))
        if key not in folders:
            folders[key] = write_model(tmp_path_factory.mktemp(kind.split()[0]), kind, **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="module")
def short_hits():
    """Has the prefix cache serve even the few tokens that a GPU would rather compute again."""
    device = startup.start()._replace(min_hit=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "start", lambda: device)
        yield


@pytest.fixture(scope="session")
def pooling(tmp_path_factory):
    """pooling("bert") is the folder of a small seeded embedder or reranker."""
    from support.pooling import write_pooling

    return cache(
        lambda name, **options: write_pooling(tmp_path_factory.mktemp("p"), name, **options)
    )


@pytest.fixture(scope="session")
def headed(tmp_path_factory):
    """headed("eagle3") has the folders of a small seeded model and of its draft head."""
    from support.heads import write_pair

    return cache(lambda name, **options: write_pair(tmp_path_factory.mktemp("h"), name, **options))
