"""A server that a test can look inside. It runs a function of this file for each line of input."""

import asyncio
import gc
import json
import runpy
import subprocess
import sys
import threading
import traceback
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

_most_calls, _leaked = Counter(), []


@contextmanager
def probed(model, *settings):
    """The process, a client for it, and a function that calls one of those below in it."""
    from support.processes import served

    def call(name, *arguments):
        print(json.dumps([name, arguments]), file=process.stdin, flush=True)
        result, error = json.loads(process.stdout.readline())
        assert not error, error
        return result

    program = [sys.executable, "-P", str(Path(__file__))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with served(model, *settings, program=program, **pipes) as (process, http):
        yield process, http, call


def count_calls():
    """From now on, counts the function calls in each turn of the event loop and of the engine."""
    from stepfuse.runtime.engine.loop import EngineLoop

    def counted(name, function):
        def turn(*arguments):
            calls = 0

            def note(_frame, event, _argument):
                nonlocal calls
                calls += event[-1] == "l"  # "call" and "c_call"

            sys.setprofile(note)
            try:
                function(*arguments)
            finally:
                sys.setprofile(None)
                _most_calls[name] = max(_most_calls[name], calls)

        return turn

    asyncio.BaseEventLoop._run_once = counted("loop", asyncio.BaseEventLoop._run_once)
    EngineLoop.run_round = counted("engine", EngineLoop.run_round)


def most_calls():
    """In one turn of each, since this was last asked."""
    found = dict(_most_calls)
    _most_calls.clear()
    return found


def set_idle_seconds(seconds):
    from stepfuse.runtime.engine import loop

    loop.IDLE_SECONDS = seconds


def live_bytes():
    """Of what Python has allocated since this was first asked, once the caches are emptied."""
    from stepfuse.actors.batch import BatchActor

    gc.unfreeze()
    (batch,) = (each for each in gc.get_objects() if type(each) is BatchActor)

    def empty_caches():
        for model in batch.engines._models.values():
            model.engine.reset()
            for worker in model.engine._workers:
                for name in ("_compiled", "_sightings"):  # an encoder has neither
                    getattr(worker.runner.forward, name, {}).clear()
        batch.metrics.recent.clear()

    asyncio.run(batch.device.call(empty_caches))
    gc.collect()
    sys._clear_type_cache()
    if not tracemalloc.is_tracing():
        tracemalloc.start()
    return tracemalloc.get_traced_memory()[0]


def plant_a_leak():
    """Keeps each request's plans for ever, as a forgotten table might."""
    from stepfuse.actors.stream import Stream

    run = Stream.run
    Stream.run = lambda stream: _leaked.append(stream.plans) or run(stream)


def _answer():
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = globals()[name](*arguments), None
        except Exception:  # or the caller would wait for ever
            answer = None, traceback.format_exc()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    threading.Thread(target=_answer, daemon=True).start()
    runpy.run_module("stepfuse", run_name="__main__")
