"""Drives an engine by hand, as the batch actor would."""

import time
from contextlib import contextmanager, nullcontext
from itertools import count
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from stepfuse import Config
from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.cpu.backend import CpuBackend
from stepfuse.runtime.distributed.agreement import agreed_model
from stepfuse.runtime.distributed.membership import leading
from stepfuse.runtime.engine.messages import Close, Draft, Open, Step
from stepfuse.runtime.loading.assembly import open_engine
from stepfuse.runtime.loading.rank_assembly import RankAssembly
from stepfuse.runtime.sampling.types import Sampling

ON_CUDA = mx.cuda.is_available()
needs_cuda = pytest.mark.skipif(not ON_CUDA, reason="needs an NVIDIA GPU")
ON_CPU = blas.library is not None and mx.default_device() == mx.cpu
needs_cpu = pytest.mark.skipif(not ON_CPU, reason="for Linux CPUs")
needs_kernels = pytest.mark.skipif(not (ON_CPU or ON_CUDA), reason="it has no kernels of ours")

UNPAGED = {}
PORTABLE = {"portable": True}
"""Unpaged KV without the CPU's attention kernel, as a Mac has it. `driving` takes this key out."""
PAGED = {"composition.paged_kv.block_size": 16, "composition.paged_kv.direct": False}
DIRECT = PAGED | {"composition.paged_kv.direct": True}
LAYOUTS = [
    pytest.param(UNPAGED, id="unpaged"),
    pytest.param(PORTABLE, id="portable", marks=needs_cpu),
    pytest.param(PAGED, id="paged"),
    pytest.param(DIRECT, id="direct", marks=needs_kernels),
]


def is_paged(layout):
    return "composition.paged_kv.block_size" in layout


def portable_attention(on=True):
    """Engines that open meanwhile read unpaged KV with MLX's operations."""
    return mock.patch.object(CpuBackend, "direct_on_slabs", not on)


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def active_memory():
    mx.synchronize()
    return mx.get_active_memory()


def config_for(folder, settings=None):
    return Config.from_dict({"model": {"id": folder, "dtype": "float32"}}, settings)


_OF_OPEN = ("caller", "priority", "adapter")


class Driver:
    def __init__(self, engine, info):
        self.engine, self.info = engine, info
        self._ids, self._output = count(), []

    def open(self, prompt_length, *, seed=0, choice=0, request=None, scope="", **sampling):
        row = next(self._ids)
        owner = {name: sampling.pop(name) for name in _OF_OPEN if name in sampling}
        opening = Open(
            sampling=Sampling(**{"temperature": 0} | sampling),
            seed=seed,
            choice=choice,
            prompt_length=prompt_length,
            request=row if request is None else request,
            scope=scope,
            **owner,
        )
        self._output.append((row, opening))
        return row

    def send(self, row, known, **step):
        self._output.append((row, Step(known=tuple(known), **step)))

    def draft(self, row, known, count, mask=None):
        self._output.append((row, Draft(known=tuple(known), count=count, mask=mask)))

    def start(self, prompt, ahead=False, **options):
        row = self.open(len(prompt), **options)
        self.send(row, prompt, ahead=ahead)
        return row

    def close(self, *rows):
        self._output += [(row, Close()) for row in rows]

    def tick(self):
        """One forward. Returns the answers."""
        messages, self._output = self._output, []
        self.report = self.engine.run_round(messages)
        self.engine.launch()
        assert self.report.stats.kv_bytes <= self.info.kv_budget
        return self.report.answers

    def settle(self):
        answers = self.tick()
        while self.engine.busy:
            time.sleep(0.001 * self.report.stalled)
            answers |= self.tick()
        return answers

    def ask(self, row, known, **step):
        self.send(row, known, **step)
        return self.settle()[row]

    def generate(self, prompt, count, ahead=False, **options):
        row, tokens = self.open(len(prompt), **options), []
        while len(tokens) < count:
            self.last = self.ask(row, tokens[-1:] or prompt, ahead=ahead)
            tokens += self.last.tokens
        self.close(row)
        self.tick()
        return tokens

    @property
    def stats(self):
        return self.engine.stats()


def on_ranks(mode):
    """A process can join only one group, so all tests that are rank 0 themselves have two ranks."""
    return {"distributed.local_ranks": 2, "distributed.mode": mode}


@contextmanager
def _ranks(folder, config):
    with leading(config, on_lost=print) as ring:
        agreed_model(ring, config, lambda: folder)
        yield RankAssembly(ring, config, submit=lambda _: None)


@contextmanager
def driving(folder, settings=None, timed=False):
    """Unless `timed`, a prompt's chunks don't depend on how fast the machine is."""
    settings = dict(settings or {})
    drafter, attention = settings.get("composition.draft.model"), settings.pop("portable", False)
    config = config_for(folder, settings)
    with (
        portable_attention(attention),
        _ranks(folder, config) if config.distributed.split else nullcontext() as ranks,
        open_engine(folder, config, drafter, ranks=ranks) as opened,
    ):
        if not timed:
            opened[0].target.scheduler.chunks.size = lambda most, beside_decode: most
        yield Driver(*opened)
