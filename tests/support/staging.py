"""Makes what happens in a run independent of how fast the machine is."""

import asyncio
from contextlib import contextmanager
from itertools import count

import pytest
from msgspec.structs import replace

from stepfuse.actors import request as actor
from stepfuse.actors.grammar import compiler, pace
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.messages import Costs, Step
from stepfuse.runtime.models import packed
from support.serving import engine_of

_CHUNK = 64
# Echo's first guess is just worth verifying, and an adaptive drafter begins below its limit.
_COSTS = Costs(per_token=0.35, draft_fixed=0.01, draft_per_token=0.001)


def allow_masked_bursts(patch, after_steps):
    """On any machine and for any grammar, once a row has taken that many plain steps."""
    patch.setattr(actor, "_PLAIN_STEPS_TO_RUN_AHEAD", after_steps)
    patch.setattr(compiler, "THREADS", 2)
    patch.setattr(pace, "POOLED_RUN", 0)
    patch.setattr(pace, "VERY_SLOW_SECONDS", 60)


@contextmanager
def without_warming_up():
    """Meanwhile, what a runtime does only after a while or with many cores, it does at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "SIGHTINGS_TO_COMPILE", 1)
        allow_masked_bursts(patch, after_steps=1)
        yield


def cheap_proposals(patch):
    """Proposals pay in every engine, whatever its own timings say."""
    patch.setattr(Engine, "_costs", lambda _: Costs(fixed=1.0, per_token=0.001))


def steady(engine):
    """Fixes the costs and the chunks, which the engine would take from its own timings."""
    at_once = bool(engine.drafter and engine.drafter.in_one_forward)
    engine._costs = lambda: replace(_COSTS, drafts_at_once=at_once)
    chunks = engine.target.scheduler.chunks
    chunks.most = _CHUNK
    chunks.size = lambda most, beside_decode: most


def start_together(runtime, requests):
    """Keeps the engines from their messages until each of these requests' rows has sent a step."""
    engines, held = runtime.batch.engines, []
    receive, rows = engines.receive, sum(request.n or 1 for request in requests)

    def holding(messages, reports_seen):
        held.extend(messages)
        if len({row for row, message in held if isinstance(message, Step)}) >= rows:
            del engines.receive
            receive(held, reports_seen)

    # A call that was queued while they were held may run after they have been let go.
    engines.receive = lambda *given: (holding if "receive" in vars(engines) else receive)(*given)


async def move_prompts_to_disk(runtime, requests):
    """Afterwards their KV is in files alone."""
    begun = (replace(request, max_tokens=1, min_tokens=None, n=1) for request in requests)
    await asyncio.gather(*map(runtime.generate, begun))
    engine = engine_of(runtime)
    while await runtime.batch.device.call(lambda: len(engine.target.rows)):
        await asyncio.sleep(0)
    await runtime.batch.device.call(engine.memory.close)


def squeeze(engine, longest_prompt):
    """Room for little more than two rows. And whatever that does, every fifth round preempts."""
    stores = [store for worker in engine._workers for store in worker.runner.stores]
    row = sum(store.bytes_for(longest_prompt + 64) for store in stores)
    engine.memory.budget.limit = max(int(2.2 * row), engine.memory.budget.used)
    run_round, calls, worker = engine.run_round, count(1), engine.target

    def squeezing(messages):
        # One that is catching up is spared, or it might never do so.
        held = [row for row in worker.scheduler.started if not (row.step and row.prefilling)]
        if held and not (call := next(calls)) % (5 * worker.runner.forward.stages):
            worker.scheduler.preempt(held[call % len(held)])
            worker.scheduler.preemptions += 1
        return run_round(messages)

    engine.run_round = squeezing
