"""The engine: takes rows' messages, runs the model or its drafter, and reports the answers.

Only the device thread calls it.
"""

from collections import Counter
from collections.abc import Iterable

from stepfuse.config.errors import RanksLost
from stepfuse.config.log import log
from stepfuse.config.presets import Composition
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.cache.staged import StagedStore
from stepfuse.runtime.engine.contention import Contention
from stepfuse.runtime.engine.drafting.drafter import Drafter
from stepfuse.runtime.engine.drafting.jobs import DraftRequest
from stepfuse.runtime.engine.encoding import ImageQueue
from stepfuse.runtime.engine.messages import (
    Answer,
    Close,
    Costs,
    Draft,
    Drafted,
    EngineStats,
    Failure,
    Grant,
    Open,
    Outcome,
    Pooled,
    Question,
    Report,
)
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.engine.validation import step_fault, unknown_token
from stepfuse.runtime.engine.worker import ModelWorker
from stepfuse.runtime.models.lora import Lora
from stepfuse.runtime.models.vision import VisionEncoder

_STARVED = Failure(
    "other models that are in use left too little of memory.budget for this request's KV, and "
    "none was unloaded in time; memory.wait_seconds sets how long it may wait",
    may_pass=True,
)


class Engine:
    def __init__(
        self,
        target: ModelWorker,
        composition: Composition,
        memory: KVCacheManager,
        backend: Backend,
        encoder: VisionEncoder | None,
        patience: float,
    ) -> None:
        """A row waits `patience` seconds for memory that only another model's unloading frees."""
        self.name = ""
        self.contention = Contention(target.scheduler, memory, patience)
        self.target, self.drafter, self.memory = target, target.drafter, memory
        self._workers: list[ModelWorker | Drafter] = [target, *filter(None, [target.drafter])]
        self._composition, self._backend, self._encoder = composition, backend, encoder
        self._images = encoder and ImageQueue(encoder, self.target.scheduler)
        self.most_proposed = min(worker.runner.most_proposed for worker in self._workers)
        self._asked: dict[Row, DraftRequest] = {}
        """The rows whose actors wait for drafts."""
        self._drafts_in_turn, self._last_rows = 0, 1
        self._answers: dict[int, Answer] = {}
        self._awaited: list[int] = []
        self._copied: Counter[int] = Counter()
        """By request, the bytes that this round's closed rows have copied to the prefix cache."""

    @property
    def busy(self) -> bool:
        has_work = self.target.scheduler.runnable or self.target.pending.in_flight
        return bool(self._answers or self._asked or has_work)

    @property
    def capturing(self) -> bool:
        """It captures a graph in each round, even with no rows."""
        return bool((replayed := self.target.runner.replayed) and replayed.due)

    def run_round(self, messages: Iterable[tuple[int, Question]]) -> Report:
        """Takes in messages, and runs one round of one model. `launch` must follow."""
        self._copied.clear()
        for row_id, message in messages:
            if (at_once := self._receive(row_id, message)) is not None:
                self._answers[row_id] = at_once
        for row, reason in self._images.advance() if self._images else ():
            self._fail(row, Failure(f"an image couldn't be encoded: {reason}"))
        for row in self.contention.review():
            self._fail(row, _STARVED)
        stalled = self.memory.crowded_out = False
        try:
            if self._is_drafters_turn():
                self._answer_drafts()
            else:
                stalled = self._run()
        except Exception as error:
            self._recover(error)
        forwards, prefills = self.target.forwards, self.target.prefills
        self._last_rows = len(forwards[-1]) if forwards else self._last_rows
        self.target.forwards, self.target.prefills = [], {}
        answers, awaited, self._answers, self._awaited = self._answers, self._awaited, {}, []
        return Report(
            model=self.name,
            answers=answers,
            awaited=awaited,
            stalled=stalled,
            crowded_out=self.memory.crowded_out or bool(self.target.scheduler.starved),
            weights_in_way=self.contention.weights_in_way(),
            stats=self.stats(),
            costs=self._costs(),
            forwards=forwards,
            prefills=prefills,
        )

    def launch(self) -> None:
        """Finishes starting the next forward. Called while the last report is on its way."""
        try:
            self.target.launch()
            self.memory.relax()
            if replayed := self.target.runner.replayed:
                replayed.capture_next()
        except Exception as error:
            self._recover(error)
        self.target.renew_masks(self._answer)

    def stats(self) -> EngineStats:
        scheduler = self.target.scheduler
        return EngineStats(
            rows=len(self.target.rows),
            queued_rows=min(scheduler.queued, len(scheduler.runnable)) + len(scheduler.unasked),
            kv_bytes=self.memory.budget.used,
            cached_prefixes=len(self.memory.prefixes),
            preemptions=scheduler.preemptions,
            encoded_pictures=self._encoder.encoded if self._encoder else 0,
            draft_forwards=self.drafter.totals["forwards"] if self.drafter else 0,
            **self.target.totals,
        )

    def count_from(self, earlier: EngineStats) -> None:
        """Has its totals go on from those of the model's last load."""
        names = ("forwards", "compiled_forwards", "forward_rows", "forward_tokens")
        self.target.totals.update({name: getattr(earlier, name) for name in names})
        self.target.scheduler.preemptions += earlier.preemptions
        if self._encoder:
            self._encoder.encoded += earlier.encoded_pictures
        if self.drafter:
            self.drafter.totals.update(forwards=earlier.draft_forwards)

    def share_device(self, shared: bool) -> None:
        """Says whether other models are taking turns with this one."""
        self.target.scheduler.chunks.beside_models = shared

    def rest(self) -> None:
        """Gives spare memory back to the system, for when no request has come for a while."""
        self.memory.rest()
        for replayed in filter(None, (worker.runner.replayed for worker in self._workers)):
            replayed.graphs.give_back_memory()
        self._backend.give_back_memory()

    def reset(self) -> None:
        """Forgets all KV, totals and timings."""
        self._forget()
        self.target.scheduler.chunks.clear()
        for worker in self._workers:
            worker.totals.clear()
            worker.costs.clear()

    def keep_adapters(self, adapters: list[Lora]) -> None:
        if loras := self.target.runner.loras:
            loras.keep(adapters)
        if replayed := self.target.runner.replayed:
            replayed.follow_adapters()

    def capture_graphs(self) -> bool:
        """Captures all that serving can need. Returns whether every model's steps are replayed."""
        for worker in self._workers:
            if worker.runner.replayed:
                worker.runner.replayed.prepare()
                worker.sampler.prepare()
        return all(worker.runner.replayed for worker in self._workers)

    def move_border(self, position: int) -> None:
        """Changes `quantized_kv_start` while nothing is held, to warm up what lies past it."""
        self.target.scheduler.border = position
        for store in self.target.runner.stores:
            if isinstance(store, StagedStore):
                store.border = position

    def close(self) -> None:
        """Ends every row, and lets the prefix cache write what it holds."""
        for row_id in list(self.target.rows):
            self._copied.clear()  # no stream is left to hold up
            self._close(row_id)
        self.memory.close()

    def _run(self) -> bool:
        """Runs a round of the model. Returns whether its rows wait for the disk or another one."""
        worker = self.target
        while not worker.run_round(self._answer):
            worker.set_aside_paused()
            if worker.scheduler.loading or worker.scheduler.encoding:
                return worker.scheduler.loading
            if not worker.involved:
                return bool(worker.scheduler.starved)
            if not self.memory.crowded_out:
                self._give_up(worker.involved[:1], "it doesn't fit in memory.kv_budget")
                break
            if not self.contention.make_way():
                return True
        if self.memory.crowded_out:
            self.contention.set_aside_starved()
        return False

    def _receive(self, row_id: int, message: Question) -> Answer | None:
        target = self.target
        if isinstance(message, Open):
            target.add(Row(row_id, message, target.runner.sequence(message, self.memory.caching)))
            return None
        row = target.rows[row_id]
        if isinstance(message, Close):
            self._close(row_id)
        elif isinstance(message, Grant):
            row.granted, row.draft = message.steps, min(message.draft, self.most_proposed)
        elif row.step or row in self._asked:
            return Failure("a step came before the last one was answered")
        elif not (message.known or getattr(message, "masked_span", None)):
            return Failure("a step needs a known token")
        elif (token := unknown_token(message, target.runner.vocabulary)) is not None:
            return Failure(f"a step has the token {token}, which the model lacks")
        elif not self.drafter and (isinstance(message, Draft) or message.draft):
            return Failure("a draft needs composition.draft")
        elif isinstance(message, Draft):
            self._asked[row] = DraftRequest(row, message.count, message.known, (message.mask, None))
        elif fault := step_fault(row, message, target.scheduler.border, self.most_proposed):
            return Failure(f"a step {fault}")
        else:
            target.accept(row, message)
        return None

    def _close(self, row_id: int) -> None:
        row = self.target.remove(row_id)
        assert row
        self._asked.pop(row, None)
        # When many of a request's long rows end at once, only the first few are cached.
        budget, request = self.memory.budget, row.open.request
        before, may_publish = budget.copied, self._copied[request] < budget.most_copied
        try:
            if self.drafter:  # first, so that the model's own prefix is the last to be evicted
                self.drafter.remove(row, may_publish)
            if may_publish:
                self.memory.publish(row.sequence)
            self.memory.release(row.sequence)
            self._copied[request] += budget.copied - before
            self.memory.relax()
        except Exception as error:
            log.error("a row's KV couldn't be cached", exc_info=error)
            self._forget()

    def _is_drafters_turn(self) -> bool:
        """It goes on until it has drafted for all rows, so that they share the next forward."""
        if (draft := self._composition.draft) and self._asked:
            self._drafts_in_turn += 1
            in_turn = self._drafts_in_turn <= draft.num_draft_tokens + 1
            if in_turn or not self.target.scheduler.runnable:
                return True
        self._drafts_in_turn = 0
        return False

    def _answer_drafts(self) -> None:
        assert self.drafter
        requests, self.target.involved = list(self._asked.values()), []
        drafts = self.drafter.start(requests)
        self._asked = {row: self._asked[row] for row in self._asked if row in drafts.waiting}
        answered = [request.row for request in requests if request.row not in self._asked]
        self._answers |= dict.fromkeys((row.id for row in answered), Drafted(()))
        self._awaited += (row.id for row in answered)
        self._answers |= {row.id: Drafted(own) for row, own in self.drafter.read(drafts).items()}

    def _answer(self, row: Row, answer: Outcome | Pooled | Failure) -> None:
        self._answers[row.id] = answer
        if row.given == 1 and not (row.step or row.ends_with_sample):
            self._awaited.append(row.id)

    def _give_up(self, rows: list[Row], reason: str) -> None:
        """Rows that failed together run again one by one, and without drafts."""
        for row in filter(lambda row: row.step, rows):
            if len(rows) > 1 or row.drafted:
                row.retry_alone, row.drafted = True, ()
            else:
                self._fail(row, Failure(f"the forward failed: {reason}"))

    def _fail(self, row: Row, failure: Failure) -> None:
        self.target.scheduler.set_step(row, None)
        self._answers[row.id] = failure

    def _recover(self, error: Exception) -> None:
        """A forward that raised may have left anything in the KV, which is only a cache."""
        if isinstance(error, RanksLost):
            raise error
        log.error("a forward failed", exc_info=error)
        self._forget()
        self._give_up(self.target.involved, str(error))

    def _forget(self) -> None:
        self.target.forget()
        self.memory.clear()

    def _costs(self) -> Costs:
        if not (target := self.target.costs.line()):
            return Costs()
        drafter = self.drafter and self.drafter.costs.line()
        (fixed, each), rows = self._backend.device.stall, self._last_rows
        if fixed and not self.target.runner.replayed:
            fixed += target[0]  # building a forward takes MLX about as long as running it
        draft = drafter or (target[0] / 10, target[1] / 10)
        at_once = bool(self.drafter and self.drafter.in_one_forward)
        return Costs(rows, *target, *draft, fixed + each * rows, at_once)
