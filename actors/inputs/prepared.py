"""Builds what a plan's choices share: compiled grammars, tool signatures and indexes."""

import json
import random
import string
from dataclasses import dataclass

import anyio

from stepfuse.actors.chat.parser import ReplyParser
from stepfuse.actors.chat.reply import StageBuilder
from stepfuse.actors.chat.tools.compiling import ToolCompiler
from stepfuse.actors.chat.tools.grammar import CallGrammar, Signature
from stepfuse.actors.chat.tools.reader import CallReader
from stepfuse.actors.chat.tools.syntax import Syntax
from stepfuse.actors.grammar.compiler import Compiler
from stepfuse.actors.grammar.state import Rule, Rules
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.planning import Plan
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.proposers.acceptance import AcceptanceRate
from stepfuse.actors.proposers.custom import CustomProposer
from stepfuse.actors.proposers.draft_model import DraftModelProposer
from stepfuse.actors.proposers.echo import EchoProposer, Index, index_of
from stepfuse.actors.proposers.grammar import GrammarProposer, outline_of
from stepfuse.actors.proposers.prediction import PredictionProposer, TokenIndex
from stepfuse.actors.proposers.proposal import Proposer
from stepfuse.actors.types import Propose
from stepfuse.config.presets import Composition
from stepfuse.config.settings import GrammarSettings


@dataclass
class PreparedPrompt:
    plan: Plan
    model: ModelInfo
    rules: Rules
    syntax: Syntax | None
    signatures: list[Signature]
    draft_acceptance: AcceptanceRate
    metrics: Metrics
    propose: Propose | None
    prediction: TokenIndex | None = None
    echo: Index | None = None
    outline: TokenIndex | None = None

    @property
    def composition(self) -> Composition:
        return self.model.composition

    @property
    def expects_speculation(self) -> bool:
        """Its first steps will probably bring more than the token that was sampled."""
        composition, bound = self.composition, self.rules.content or self.rules.must_call
        jumps = bound and (composition.grammar_jump or composition.grammar_proposals)
        return bool(jumps or self.propose or self.prediction or composition.draft)

    def parser(self, choice: int) -> ReplyParser:
        def name_call(index: int) -> str:
            # Nine letters or digits, which is all that Mistral's templates take back.
            draw = random.Random(f"{self.plan.nonce} {choice} {index}")
            return "".join(draw.choices(string.ascii_letters + string.digits, k=9))

        calls = None
        if self.syntax and self.signatures:
            calls = CallReader(self.syntax, self.signatures, self.rules.vocabulary, name_call)
        return ReplyParser(self.rules, self.plan.stops, self.plan.drop_leading_space, calls)

    def proposers(self) -> list[Proposer]:
        """One choice's, likeliest to be right first."""
        vocabulary, length, draft = (
            self.rules.vocabulary,
            len(self.plan.prompt),
            self.composition.draft,
        )
        proposers: list[Proposer | None] = [
            CustomProposer(self.propose, vocabulary.size) if self.propose else None,
            PredictionProposer(self.prediction, length) if self.prediction else None,
            EchoProposer(self.echo, length) if self.echo is not None else None,
            DraftModelProposer(draft, self.draft_acceptance) if draft else None,
            GrammarProposer(self.outline, vocabulary, length) if self.outline else None,
        ]
        return [proposer for proposer in proposers if proposer]


class Outfitter:
    def __init__(
        self,
        model: ModelInfo,
        settings: GrammarSettings,
        workers: anyio.CapacityLimiter,
        metrics: Metrics,
    ) -> None:
        self._model, self._workers, self._metrics = model, workers, metrics
        self._grammars = Compiler(model.vocabulary, settings)
        self._tools = ToolCompiler(self._grammars, workers)
        self._stages = StageBuilder(model.vocabulary)
        self._draft_acceptance = AcceptanceRate(0.7, weight=4, memory=64)

    async def prepared(self, plan: Plan, propose: Propose | None) -> PreparedPrompt:
        model, tools, composition = self._model, plan.tools, self._model.composition
        reply = plan.reply or model.chat.legacy_reply
        content, calls = None, None
        if plan.grammar:
            self._grammars.check_size(plan.grammar.text, plan.grammar.field)
            content = await self._grammars.compile(plan.grammar, plan.whitespace)
        if tools and reply.calls:
            writer = CallGrammar(reply.calls, tools.parallel, reply.legacy, model.vocabulary)
            calls = await self._tools.compile(tools, writer)
        rules = Rules(
            model.vocabulary,
            self._stages.build(reply, plan.reasoning, tools, content is not None),
            eos=plan.eos,
            stop_tokens=plan.stop_tokens,
            min_tokens=plan.min_tokens,
            reasoning_budget=plan.max_reasoning_tokens,
            content=content,
            calls=calls.grammar if calls else None,
            must_call=bool(tools and tools.required),
            fills=tuple(Rule(rule.after.encode(), rule.text.encode()) for rule in plan.fill),
        )
        signatures = calls.signatures if calls else []
        prepared = PreparedPrompt(
            plan,
            model,
            rules,
            reply.calls,
            signatures,
            self._draft_acceptance,
            self._metrics,
            propose,
        )
        if (
            plan.prediction
            or composition.echo
            or (composition.grammar_proposals and (content or calls))
        ):
            await anyio.to_thread.run_sync(self._index, prepared, limiter=self._workers)
        return prepared

    def _index(self, prepared: PreparedPrompt) -> None:
        plan, composition = prepared.plan, prepared.composition
        prepared.prediction = TokenIndex(plan.prediction) if plan.prediction else None
        prepared.echo = index_of(plan.prompt) if composition.echo else None
        if composition.grammar_proposals and (plan.grammar or plan.tools):
            schemas = [
                each.schema
                for each in prepared.signatures
                if prepared.syntax and not prepared.syntax.pairs
            ]
            compact = bool(prepared.syntax and prepared.syntax.compact)
            if plan.grammar and plan.grammar.kind == "json":
                schemas.insert(0, json.loads(plan.grammar.text))
                compact = plan.whitespace == "compact"
            prepared.outline = outline_of(schemas, compact, self._model.vocabulary)
