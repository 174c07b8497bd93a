"""Captures traces as CUDA graphs, over the weights and the KV that MLX owns, and replays them."""

import ctypes
import os
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.config.log import log
from stepfuse.runtime.backends.cuda import compiler
from stepfuse.runtime.backends.cuda.bindings import api, driver
from stepfuse.runtime.backends.cuda.compiler import Kernel
from stepfuse.runtime.backends.cuda.cublas import Cublas
from stepfuse.runtime.backends.cuda.kernels import addresses_of, launch
from stepfuse.runtime.backends.cuda.linear import widened
from stepfuse.runtime.backends.cuda.segments import read_at, write_at
from stepfuse.runtime.backends.cuda.stream import Stream
from stepfuse.runtime.backends.cuda.tracing import Launch, Trace, Traced
from stepfuse.runtime.backends.replay import Call, Choices, DeviceArray
from stepfuse.runtime.sampling.arrays import NextTokens

RECORD = 44
"""The integers that sample.cu writes for a row of logits."""
_CHOOSE = Kernel("choose", (mx.int32,) * 2, 256, (("RECORD", RECORD),))


@dataclass(eq=False)
class _Weight:
    """An array of MLX's that graphs read by its address."""

    given: mx.array
    """Holding it keeps its `id` from being used again."""
    held: mx.array
    """While this exists, MLX neither frees that memory nor changes it in place."""
    address: int = 0


class _Graph(NamedTuple):
    executable: Any
    outputs: list[DeviceArray]
    """They lie in the scratch memory, which all graphs share."""
    weights: set[int]
    call: Call


class CudaGraphs:
    most_ints = 2**22

    def __init__(self) -> None:
        mx.eval(mx.zeros(64) + 1)
        _compile_all({_CHOOSE})
        self.captures = 0
        self._graphs: dict[Hashable, _Graph] = {}
        self._weights: dict[int, _Weight] = {}
        self._mlx_memory = (0, 0)
        with ExitStack() as stack:
            self.stream = Stream()
            stack.callback(self.stream.close)
            self._cublas = Cublas(self.stream)
            stack.callback(self._cublas.close)
            self._ints = self.stream.empty((self.most_ints,), mx.int32)
            self._scratch = self.stream.empty((0,), mx.uint8)
            self._resources = stack.pop_all()

    def capture(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if call.key not in self._graphs:
                self._graphs[call.key] = self._captured(call)
                self.captures += 1

    def replay(self, calls: Sequence[Call], touches_kv: bool = False) -> list[DeviceArray]:
        self.capture(calls)
        self._follow_moved_weights()
        stream, rows, done = self.stream, sum(call.rows * call.turns for call in calls), 0
        like = self._graphs[calls[0].key].outputs
        results = [stream.empty((rows, *each.shape[1:]), each.dtype) for each in like]
        for call in calls:
            graph, parts = self._graphs[call.key], call.ints + _table(call.choices)
            if sum(map(len, parts)) > self.most_ints:
                raise ValueError(f"a replay takes {self.most_ints} integers at most")
            stream.upload(self._ints.address, parts)
            with stream.in_order_with_mlx() if touches_kv else nullcontext():
                for turn in range(call.turns):
                    if call.choices:
                        last = turn and results[0].address + (done - call.rows) * 4 * RECORD
                        self._choose(call.choices, sum(map(len, call.ints)), turn, last)
                    driver("cuGraphLaunch", graph.executable, stream.handle)
                    for result, output in zip(results, graph.outputs, strict=True):
                        size = result.row_bytes
                        stream.copy(result.address + done * size, output.address, call.rows * size)
                    done += call.rows
        return results

    def forget(self, keys: Sequence[Hashable] | None = None) -> None:
        keys = list(self._graphs) if keys is None else keys
        self.stream.wait()  # weights may be freed next
        for graph in filter(None, [self._graphs.pop(key, None) for key in keys]):
            driver("cuGraphExecDestroy", graph.executable)
        used = set[int]().union(*(graph.weights for graph in self._graphs.values()))
        self._weights = {key: self._weights[key] for key in used}

    def token_codes(self, tokens: NextTokens, size: int) -> np.ndarray:
        codes = np.zeros(2 + size, np.int32)
        codes[2 : 2 + len(tokens.codes)] = tokens.codes
        if tokens.sampled is not None:
            codes[:2].view(np.uint64)[0] = tokens.sampled.address
        return codes

    def tokens_of(self, codes: mx.array) -> mx.array:
        count = len(codes) - 2
        outputs, blocks = [((count,), mx.int32)], (-(-count // 256), 1)
        return launch("next_tokens", [codes], outputs, blocks, 256, (count,), RECORD=RECORD)[0]

    def rows_at(self, addresses: mx.array, width: int, dtype: mx.Dtype) -> mx.array:
        return read_at(addresses, width, dtype)

    def write_rows(self, addresses: mx.array, rows: mx.array) -> None:
        write_at(addresses, rows)

    def look_up(self, table: mx.array, ids: mx.array) -> mx.array:
        return widened([table], {}, table.dtype, ids, ids)

    def to_mlx(self, array: DeviceArray) -> mx.array:
        return mx.array(self.stream.download(array)()).view(array.dtype).reshape(array.shape)

    def give_back_memory(self) -> None:
        self.stream.give_back_memory()

    def close(self) -> None:
        with suppress(RuntimeError), self._resources:  # a GPU that has faulted fails every call
            self.forget()
        self._graphs, self._weights = {}, {}

    def _choose(self, choices: Choices, table: int, turn: int, previous: int) -> None:
        """It is outside the graph, whose kernels read their integers before they await others."""
        (rows, most), (count, width) = choices.follows.proposed.shape, choices.values.shape
        sizes = table, rows, most, count, width, turn
        call = Launch(_CHOOSE, (-(-(count + rows) // 256), 1), sizes)
        _launch(call, [previous, self._ints.address], self.stream.handle, early=False)

    def _captured(self, call: Call) -> _Graph:
        trace = Trace()
        ints: Any = Traced(trace, trace.ints, 0, (self.most_ints,), mx.int32)
        outputs: list[Any] = call.function(ints)
        if (size := trace.lay_out(outputs)) > len(self._scratch):
            self._scratch = self.stream.empty((size,), mx.uint8)  # earlier graphs keep the old one
        _compile_all({each.launch.kernel for each in trace.operations if each.launch})
        weights = self._hold([x for each in trace.operations for x in each.tensors])

        def address(x: Any) -> int:
            if not isinstance(x, Traced):
                return self._weights[id(x)].address
            memory = self._ints if x.storage is trace.ints else self._scratch
            return memory.address + x.storage.offset + x.offset

        stream, modes = self.stream.handle, api().CUstreamCaptureMode
        driver("cuStreamBeginCapture", stream, modes.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for kernel, tensors in trace.operations:
                if kernel:
                    _launch(kernel, list(map(address, tensors)), stream)
                else:
                    self._cublas.multiply(list(map(address, tensors)), *tensors[:2])
        except BaseException:
            driver("cuGraphDestroy", driver("cuStreamEndCapture", stream))
            raise
        graph = driver("cuStreamEndCapture", stream)
        try:
            executable = driver("cuGraphInstantiate", graph, 0)
        finally:
            driver("cuGraphDestroy", graph)
        driver("cuGraphUpload", executable, stream)
        arrays = [DeviceArray(self._scratch, address(x), x.shape, x.dtype) for x in outputs]
        return _Graph(executable, arrays, weights, call._replace(ints=[], choices=None))

    def _hold(self, tensors: list[Any]) -> set[int]:
        """Finds the addresses of those that are MLX's. Returns their keys in `_weights`."""
        arrays = {id(x): x for x in tensors if not isinstance(x, Traced)}
        new = [
            _Weight(x, mx.contiguous(x)) for key, x in arrays.items() if key not in self._weights
        ]
        for weight, address in zip(new, addresses_of([each.held for each in new]), strict=True):
            weight.address, self._weights[id(weight.given)] = address, weight
        return set(arrays)

    def _follow_moved_weights(self) -> None:
        """MLX moves an array to other memory when the host reads it, and that changes its totals.

        Nothing of ours reads a weight, but the addresses are checked after any such change.
        """
        if self.stream.mlx_memory() == self._mlx_memory:
            return
        weights = list(self._weights.items())
        now = addresses_of([weight.held for _, weight in weights])
        if moved := {key for (key, own), at in zip(weights, now, strict=True) if own.address != at}:
            log.warning("some weights have moved, so their graphs are captured again")
            stale = [graph.call for graph in self._graphs.values() if graph.weights & moved]
            self.forget([call.key for call in stale])
            self.capture(stale)
        self._mlx_memory = self.stream.mlx_memory()


def _table(choices: Choices | None) -> list[np.ndarray]:
    """As the choose kernel reads it."""
    if not choices:
        return []
    sampled, firsts, proposed = choices.follows
    tokens = np.full(len(firsts), -1) if choices.tokens is None else choices.tokens
    tables = (firsts, tokens, proposed), (choices.places, choices.rows, choices.values)
    address = np.array([sampled.address], np.uint64).view(np.int32)
    return [address, *(np.column_stack(each).astype(np.int32).ravel() for each in tables)]


_loaded: set[Kernel] = set()


def _compile_all(kernels: set[Kernel]) -> None:
    """Compiles new kernels side by side, and loads them before any capture begins."""
    if new := kernels - _loaded:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(partial(_code, compiler.this_architecture()), new))
        _loaded.update(kernel for kernel in new if _function(kernel))


def _code(architecture: str, kernel: Kernel) -> bytes:
    return compiler.compiled(kernel, architecture)


@cache
def _function(kernel: Kernel) -> Any:
    module = driver("cuModuleLoadData", _code(compiler.this_architecture(), kernel))
    return driver("cuModuleGetFunction", module, compiler.symbol(kernel).encode())


def _launch(call: Launch, addresses: list[int], stream: Any, early: bool = True) -> None:
    cuda, function = api(), _function(call.kernel)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *call.blocks, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = call.kernel.threads, 1, 1
    config.hStream, config.sharedMemBytes = stream, call.shared_bytes
    if call.shared_bytes:
        most = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver("cuFuncSetAttribute", function, most, call.shared_bytes)
    if early and (attributes := _early_start()):
        config.attrs, config.numAttrs = attributes, len(attributes)
    types: list[Any] = [ctypes.c_void_p] * len(addresses)
    types += [ctypes.c_float if isinstance(x, float) else ctypes.c_int for x in call.scalars]
    driver("cuLaunchKernelEx", config, function, ((*addresses, *call.scalars), tuple(types)), 0)


@cache
def _early_start() -> list[Any]:
    """Lets a kernel start before those before it have ended, where it can: see ptx.cu."""
    if int(mx.device_info()["compute_capability_major"]) < 9:
        return []
    attribute, names = api().CUlaunchAttribute(), api().CUlaunchAttributeID
    attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return [attribute]
