"""Counts what each feature of the matrix does in a run, so that being switched on isn't enough."""

from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

from stepfuse.actors.proposers.drafts import DraftProposer
from stepfuse.actors.request import RequestActor
from stepfuse.runtime.backends.portable import attention
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.disk import DiskCache
from stepfuse.runtime.cache.pages import PageStore
from stepfuse.runtime.cache.spec import AttentionSpec, RecurrentSpec
from stepfuse.runtime.cache.staged import StagedStore
from stepfuse.runtime.distributed.leader import Leader
from stepfuse.runtime.engine.worker import ModelWorker
from stepfuse.runtime.models import quantizing
from stepfuse.runtime.models.replayed import ReplayedForward
from support.serving import engine_of

_FEW_ROWS = 3


class Activity:
    """A request is known by its seed, which is its case's number."""

    def __init__(self):
        self.counts, self.by_request = Counter(), defaultdict(set)
        self._were_plain = set()

    def loading(self):
        return _observing([(quantizing, "quantize", lambda done, *_: self._note(quantize=done))])

    @contextmanager
    def serving(self, runtime, case):
        """The case names the model and the KV scheme that the runtime has."""
        self._engine, self._info, self._case = engine_of(runtime), runtime.model_info, case
        target, drafter = self._engine.target, self._engine.drafter
        observers = [
            (ModelWorker, "_build", self._forward),
            (target, "_settle", self._settled),
            (target.runner.batch, "sampling_batch", self._draws),
            *((worker.runner, "run", self._ran) for worker in self._engine._workers),
            *([(drafter, "_sampling", self._draft_draws)] if drafter else ()),
            (target.sampler, "_choose", lambda *_: self._note(choices=True)),
            (target.sampler, "_noisy", lambda *_: self._note(noisy_choices=True)),
            (ReplayedForward, "build", lambda built, *_: self._count("graph replay", built)),
            (Leader, "build", lambda *_: self._count(self._info.distributed.mode)),
            (DraftProposer, "offer", self._offer),
            (DiskCache, "get", lambda found, *_: self._note(prefix_cache_dir=found)),
            (attention.PortableAttention, "_read", self._attended),
            (RequestActor, "_commit", self._committed),
        ]
        with _observing(observers):
            yield
        counts, metrics = self.counts, runtime.batch.metrics
        counts["preemption"] = self._engine.stats().preemptions
        counts["vector_greedy_sampling"] = counts.pop("choices", 0) - counts.pop("noisy_choices", 0)
        counts["second model"] = min(counts.pop("beside", 0), counts.pop("second's", 0))
        counts["grammar_proposals"] = metrics.proposed["grammar"]
        counts["propose"] = metrics.accepted["custom"]
        counts.update({name: metrics.accepted[name] for name in ("echo", "prediction")})
        if draft := self._info.composition.draft:
            name = "draft model" if draft.method == "model" else draft.method
            accepted = metrics.accepted["draft"]
            counts[name] = min(accepted, metrics.proposed["draft"] - accepted)

    def note_reply(self, request, result):
        has_masks = "masks" in self.by_request[request.seed]
        if result.usage.forced_tokens and not (request.tools or (request.fill and request.grammar)):
            self.counts.update(["fill", "fill rules"] if request.fill else ["grammar_jump"])
        self._note(stop=result.stop)
        self._by(
            request.seed,
            grammar=request.grammar and has_masks,
            tools=request.tools and has_masks,
            logprobs=result.logprobs,
            n=len(result.choices) > 1,
        )

    @property
    def acted(self):
        return {*+self.counts, *(name for own in self.by_request.values() for name in own)}

    def _count(self, name, happened=True):
        self.counts[name] += bool(happened)

    def _note(self, **happened):
        self.counts.update(name for name, value in happened.items() if value)

    def _by(self, number, /, **happened):
        self.by_request[number].update(name for name, value in happened.items() if value)

    def _forward(self, _, worker, work, samples):
        if worker is not self._engine.target:
            self._count("second's")
            return
        prompts, scheduler = [item for item in work if item.prefilling], worker.scheduler
        self._note(
            batching=len(work) > 1,
            beside=any(other.budget.used for other in self._engine.memory.neighbours),
            max_rows=len(scheduler.placed()) == _FEW_ROWS < len(scheduler.runnable),
            mixed_prefill=0 < len(prompts) < len(work),
            prefill_tail_split=any(item.row.sequence.behind == 1 for item in prompts),
        )
        # No forward of such a model could leave out what makes it so.
        if (model := self._case["model"]) in ("full attention", "experts", "vision"):
            self._count(model, len(work) > 1)
        for row in (item.row for item in work):
            self._by(row.open.seed, adapter=row.open.adapter, image=row.open.images)
            self._layers(worker.runner, row.sequence)
            kind = "block diffusion" if self._info.context == "blocks" else "masked"
            self._count(kind, row.masked_span)

    def _layers(self, runner, sequence):
        layers = zip(runner.forward.groups, runner.stores, sequence.entries, strict=False)
        for spec, store, entry in layers:
            if not isinstance(spec, AttentionSpec):
                self._note(recurrent=isinstance(spec, RecurrentSpec) and entry.floor)
                continue
            is_coded, border = spec.codec != PLAIN, 0
            if isinstance(store, StagedStore):
                is_coded, border = entry.pool in store.coded.pools(), store.border
                self._note(quantized_kv_start=is_coded and sequence in self._were_plain)
                self._were_plain |= set() if is_coded else {sequence}
                store = store.coded if is_coded else store.plain
            self._count(self._case["kv"] or "kv 8", is_coded)
            self._count("sliding window", spec.window and entry.floor > border)
            self._note(latent=spec.latent, paged_kv=isinstance(store, PageStore))

    def _ran(self, output, *_, **__):
        self._note(compiled_decode=output.compiled)

    def _settled(self, _, sampled, *__):
        if (step := sampled.row.step) and sampled.tokens:  # it goes on
            self._count("masked bursts" if step.next_masks else "bursts")

    def _draws(self, sampling, draws, *_):
        for at, opening in enumerate(self._openings(draws)):
            changed = sampling.adjustments.get(at)
            penalties = changed and (changed.changes[:, 0] != 1).any()
            heat = sampling.dials[at, 0]
            self._by(opening.seed, masks=draws[at].mask, seed=heat, penalties=penalties)

    def _draft_draws(self, sampling, draws, *_):
        is_sampled = any(opening.sampling.temperature for opening in self._openings(draws))
        self._note(greedy_draft=is_sampled and not sampling.dials[:, 0].any())

    def _openings(self, draws):
        return [self._engine.target.runner.batch._slots[draw.sequence].open for draw in draws]

    def _offer(self, offer, proposer, *_, **__):
        self._note(adaptive=offer.tokens < proposer._most)

    def _attended(self, _, reader, read, *__):
        self._note(fused_sdpa=read.spec.codec.tiled)
        self._count("portable attention")

    def _committed(self, _, actor, token, logprob, source):
        self._by(actor._plan.seed, resume=source == "resumed")


@contextmanager
def _observing(observers):
    """Meanwhile each function also passes its result and its arguments to its observer."""

    def observed(function, observer):
        def both(*given, **named):
            result = function(*given, **named)
            observer(result, *given, **named)
            return result

        return both

    with ExitStack() as stack:
        for owner, name, observer in observers:
            both = observed(getattr(owner, name), observer)
            stack.enter_context(mock.patch.object(owner, name, both))
        yield
