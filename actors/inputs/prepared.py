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
from stepfuse.actors.inputs.model_info import Served
from stepfuse.actors.inputs.planning import Plan
from stepfuse.actors.metrics import Meters
from stepfuse.actors.proposers.acceptance import Odds
from stepfuse.actors.proposers.custom import Custom
from stepfuse.actors.proposers.draft_model import Drafter
from stepfuse.actors.proposers.echo import Echo, Index, index_of
from stepfuse.actors.proposers.grammar import Outline, outline_of
from stepfuse.actors.proposers.prediction import Prediction, Script
from stepfuse.actors.proposers.proposal import Source
from stepfuse.actors.types import Propose
from stepfuse.config.presets import Composition
from stepfuse.config.settings import GrammarSettings


@dataclass
class Kit:
    plan: Plan
    served: Served
    rules: Rules
    syntax: Syntax | None
    signatures: list[Signature]
    draft_odds: Odds
    meters: Meters
    propose: Propose | None
    prediction: Script | None = None
    echo: Index | None = None
    outline: Script | None = None

    @property
    def composition(self) -> Composition:
        return self.served.traits.composition

    @property
    def restless(self) -> bool:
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

    def sources(self) -> list[Source]:
        """One choice's, likeliest to be right first."""
        vocabulary, length, draft = (
            self.rules.vocabulary,
            len(self.plan.prompt),
            self.composition.draft,
        )
        sources: list[Source | None] = [
            Custom(self.propose, vocabulary.size) if self.propose else None,
            Prediction(self.prediction, length) if self.prediction else None,
            Echo(self.echo, length) if self.echo is not None else None,
            Drafter(draft, self.draft_odds) if draft else None,
            Outline(self.outline, vocabulary, length) if self.outline else None,
        ]
        return [source for source in sources if source]


class Outfitter:
    def __init__(
        self,
        served: Served,
        settings: GrammarSettings,
        workers: anyio.CapacityLimiter,
        meters: Meters,
    ) -> None:
        self._served, self._workers, self._meters = served, workers, meters
        self._grammars = Compiler(served.vocabulary, settings)
        self._tools = ToolCompiler(self._grammars, workers)
        self._stages = StageBuilder(served.vocabulary)
        self._draft_odds = Odds(0.7, weight=4, memory=64)

    async def kit(self, plan: Plan, propose: Propose | None) -> Kit:
        served, tools, composition = self._served, plan.tools, self._served.traits.composition
        reply = plan.reply or served.chat.legacy_reply
        content, calls = None, None
        if plan.grammar:
            self._grammars.check_size(plan.grammar.text, plan.grammar.field)
            content = await self._grammars.compile(plan.grammar, plan.whitespace)
        if tools and reply.calls:
            writer = CallGrammar(reply.calls, tools.parallel, reply.legacy, served.vocabulary)
            calls = await self._tools.compile(tools, writer)
        rules = Rules(
            served.vocabulary,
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
        kit = Kit(
            plan, served, rules, reply.calls, signatures, self._draft_odds, self._meters, propose
        )
        if (
            plan.prediction
            or composition.echo
            or (composition.grammar_proposals and (content or calls))
        ):
            await anyio.to_thread.run_sync(self._index, kit, limiter=self._workers)
        return kit

    def _index(self, kit: Kit) -> None:
        plan, composition = kit.plan, kit.composition
        kit.prediction = Script(plan.prediction) if plan.prediction else None
        kit.echo = index_of(plan.prompt) if composition.echo else None
        if composition.grammar_proposals and (plan.grammar or plan.tools):
            schemas = [
                each.schema for each in kit.signatures if kit.syntax and not kit.syntax.pairs
            ]
            compact = bool(kit.syntax and kit.syntax.compact)
            if plan.grammar and plan.grammar.kind == "json":
                schemas.insert(0, json.loads(plan.grammar.text))
                compact = plan.whitespace == "compact"
            kit.outline = outline_of(schemas, compact, self._served.vocabulary)
