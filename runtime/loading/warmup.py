"""Runs made-up requests before real ones, since MLX builds each kernel when it is first used."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from stepfuse.config.errors import ModelError
from stepfuse.config.progress import Advance, stage
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.cache.block_pool import round_up
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.messages import (
    Close,
    Draft,
    Drafted,
    EngineInfo,
    Failure,
    MaskedSpan,
    Open,
    Outcome,
    Pooled,
    Pooling,
    Question,
    Step,
)
from stepfuse.runtime.models.packed import PADDED_TOKENS, SIGHTINGS_TO_COMPILE
from stepfuse.runtime.sampling.types import Sampling

_BLOCK = 32
_GREEDY = Sampling(temperature=0)
_EVERYTHING = Sampling(
    top_p=0.9, top_k=40, min_p=0.01, repetition_penalty=1.1, presence_penalty=0.1, logprobs=2
)


class _Run(NamedTuple):
    """Rows that start together. Those of one length have one prompt, so they share a prefix."""

    lengths: list[int]
    sampling: Sampling
    steps: int
    masked: bool = False
    scored: bool = False
    """The first row has its prompt scored, and the others ask for no logprobs."""


def warm_up(engine: Engine, info: EngineInfo, device: Device) -> None:
    border = info.composition.kv.quantized_kv_start
    positions = (1, border) if border else (0,)
    runs = list(_runs(device, info.composition.max_rows))
    if device.builds_per_shape and engine.capture_graphs():
        # What is left to MLX is copying a shared prefix's last page, or its state.
        runs = [_Run([40, 300, 300], _EVERYTHING, 2, masked=True)]
    with stage("warming up", total=len(positions) * len(runs)) as advance:
        for position in positions:
            engine.move_border(position)
            traffic = _Traffic(engine, info, advance)
            for run in runs:
                traffic.run(*run)
            engine.reset()


def warm_up_pooler(engine: Engine, context: int, whole: bool) -> int:
    """Returns the size of the model's vectors. With `whole`, a text is one block."""
    size, ids = 0, count(-(2**41))
    with stage("warming up", total=2) as advance:
        for lengths in ([3], [40, 2, 24]):
            messages: list[tuple[int, Question]] = []
            for length in (min(each, context) for each in lengths):
                opening = Open(
                    sampling=_GREEDY,
                    seed=0,
                    choice=0,
                    prompt_length=length,
                    request=(row := next(ids)),
                    max_tokens=1,
                    may_persist=False,
                    block_length=length if whole else 1,
                    pooling=Pooling(),
                )
                messages += [(row, opening), (row, Step(known=(1,) * length))]
            while messages or engine.busy:
                answers = engine.run_round(messages).answers
                engine.launch()
                messages = [(row, Close()) for row in answers]
                advance(len(answers) / len(lengths))
                for answer in answers.values():
                    if isinstance(answer, Failure):
                        raise ModelError(f"warming up, {answer.reason}")
                    assert isinstance(answer, Pooled)
                    size = len(answer.vector) // 4
    engine.reset()
    return size


def _runs(device: Device, most_rows: int) -> Iterator[_Run]:
    if not device.builds_per_shape:
        # Fused elementwise kernels vary with shapes only at 1.
        for rows in {1, min(2, most_rows)}:
            yield _Run([2] * rows, _GREEDY, SIGHTINGS_TO_COMPILE + 1)
        if device.warm_up_prompt:
            yield _Run([device.warm_up_prompt], _EVERYTHING, 2, masked=True)
        return
    for rows in sorted({min(round_up(size), most_rows) for size in range(1, most_rows + 1)}):
        yield _Run([4] * rows, _GREEDY, SIGHTINGS_TO_COMPILE + 2)
    for length in sorted({round_up(size) for size in range(8, device.chunk + 1)}):
        for _ in range(SIGHTINGS_TO_COMPILE if length <= PADDED_TOKENS else 1):
            yield _Run([length], _GREEDY, 1)
    for sampling in (_GREEDY, Sampling(), Sampling(top_p=0.9), _EVERYTHING):
        for lengths in ([100], [40, 300, 300], [100] * 12):
            for masked in (False, True):
                yield _Run(lengths, sampling, 2, masked)
    yield _Run([100, 40], _EVERYTHING, 2, scored=True)


class _Traffic:
    def __init__(self, engine: Engine, info: EngineInfo, advance: Advance) -> None:
        self._engine, self._info, self._ids = engine, info, count(-(2**40))
        self._advance = advance

    def run(
        self, lengths: list[int], sampling: Sampling, steps: int, masked: bool, scored: bool
    ) -> None:
        """Advances the progress by 1 in all, and reports after each round."""
        info = self._info
        steps = min(steps, info.max_context - 1)
        masks = (b"\xff" * -(-info.vocab_size // 8),) * masked
        masked_span = None
        if info.context != "causal":
            steps, sampling = 1, replace(sampling, logprobs=sampling.logprobs or 0)
            size = min(_BLOCK, info.max_context - 1)
            masked_span = MaskedSpan(
                tokens=(0,) * size, masked=(0, size - 1), least=1, threshold=1, in_order=False
            )
        room = info.max_context - (len(masked_span.tokens) if masked_span else steps)
        messages: list[tuple[int, Question]] = []
        left = {}
        scope = f"warm-up {next(self._ids)}"
        for length in lengths:
            row, size = next(self._ids), min(length, room)
            left[row] = steps
            opening = Open(
                sampling=sampling,
                seed=0,
                choice=0,
                prompt_length=size,
                request=row,
                scope=scope,
                may_persist=False,
            )
            prompt = (length % info.vocab_size,) * size
            first = Step(known=prompt, masks=masks, ahead=steps > 1, masked_span=masked_span)
            if scored and not masked_span:
                first = first if messages else replace(first, score=size - 1)
                sampling = replace(sampling, logprobs=None)
            messages += [(row, opening), (row, first)]
        while messages or any(left.values()):
            answers, messages = self._engine.run_round(messages).answers, []
            self._engine.launch()
            sampled = sum(not isinstance(answer, Drafted) for answer in answers.values())
            self._advance(sampled / (len(lengths) * steps))
            for row, answer in answers.items():
                if isinstance(answer, Failure):
                    raise ModelError(f"warming up, {answer.reason}")
                if isinstance(answer, Drafted):
                    messages.append((row, Step(known=(0,))))
                    continue
                assert isinstance(answer, Outcome)
                left[row] -= 1
                if info.composition.draft and left[row] == 1:
                    messages.append((row, Draft(known=(0,), count=SIGHTINGS_TO_COMPILE + 1)))
                    continue
                step = Step(known=answer.tokens, masks=masks, ahead=left[row] > 1)
                messages.append((row, step if left[row] else Close()))
