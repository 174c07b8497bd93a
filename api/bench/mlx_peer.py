"""The peers' side of a benchmark, run as a process of its own: `mlx_peer KIND ARGUMENTS...`."""

import json
import os
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stepfuse.runtime.backends import startup
from stepfuse.runtime.backends.cpu import cores
from stepfuse.runtime.distributed.local import loopback_hosts

_ranks: list[subprocess.Popen[bytes]] = []


def serve(arguments: list[str], same_blas: bool) -> None:
    """mlx_lm.server. With `same_blas`, on a CPU it gets our sgemm and computes in float32."""
    if same_blas:
        startup.start()
    from mlx_lm import server

    if same_blas:
        server.load, server.sharded_load = _load, partial(_widened, server.sharded_load)
    socketserver.TCPServer.request_queue_size = 1024  # the default, 5, drops a burst of clients
    sys.argv = ["mlx_lm.server", *arguments]
    server.main()


def generate(folder: str) -> None:
    """For each line of jobs, run mlx-lm's `BatchGenerator`, and answer with a line of timings."""
    startup.start()
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator

    model, tokenizer = _load(folder)
    print(flush=True)
    for line in sys.stdin:
        clients, jobs, dues = json.loads(line)
        queue = [(tokenizer.encode(job["prompt"]), job["max_tokens"]) for job in reversed(jobs)]
        if free := mx.device_info().get("free_memory"):
            # Or MLX would keep freed buffers until they filled a GPU that other targets share.
            mx.set_memory_limit(mx.get_active_memory() + int(free) * 9 // 10)
        generator = BatchGenerator(model, completion_batch_size=clients)
        timings: dict[int, dict[str, Any]] = {}
        running, began = 0, time.perf_counter()
        while queue or running:
            if not running:
                time.sleep(max(began + dues[0] - time.perf_counter(), 0))
            while queue and running < clients and (now := time.perf_counter()) >= began + dues[0]:
                (prompt, count), due = queue.pop(), dues.pop(0)
                (uid,) = generator.insert([prompt], [count])
                timings[uid] = {"sent": began + due if due else now, "pieces": []}
                running += 1
            for response in generator.next()[1]:
                timing = timings[response.uid]
                timing["pieces"].append(time.perf_counter())
                if response.finish_reason:
                    timing |= {"ended": timing["pieces"][-1], "tokens": len(timing["pieces"])}
                    running -= 1
        generator.close()
        mx.clear_cache()  # the other targets may share its GPU
        mx.synchronize()
        print(json.dumps(list(timings.values())), flush=True)


def _start_ranks(count: int, hosts: Path) -> None:
    """Does what `mlx.launch -n` does, whose own process would keep a core busy."""
    if "MLX_RANK" in os.environ:
        threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
        return
    if sys.platform == "linux":  # keeping them to cores of their own would slow these ranks
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cores.thread_count() // count, 1)))
    hosts.write_text(json.dumps(loopback_hosts(count)))
    os.environ |= {"MLX_HOSTFILE": str(hosts), "MLX_RANK": "0"}
    for rank in range(1, count):  # each ends when its input does, which is with this process
        own = os.environ | {"MLX_RANK": str(rank)}
        _ranks.append(subprocess.Popen(sys.orig_argv, env=own, stdin=subprocess.PIPE))


def _load(*arguments: Any, **options: Any) -> Any:
    import mlx_lm

    return _widened(mlx_lm.load, *arguments, **options)


def _widened(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    import mlx.core as mx

    loaded = load(*arguments, **options)
    if mx.default_device() == mx.cpu:
        loaded[0].set_dtype(mx.float32)
        mx.eval(loaded[0].parameters())
    return loaded


if __name__ == "__main__":
    kind, *rest = sys.argv[1:]
    if kind == "batch-generator":
        generate(*rest)
    elif kind == "gguf":
        from stepfuse.api.bench.gguf_export import export

        export(Path(rest[0]), Path(rest[1]), int(rest[2]))
    else:
        if int(rest[0]) > 1:
            _start_ranks(int(rest[0]), Path(rest[1]))
        serve(rest[2:], same_blas=kind == "mlx-lm")
