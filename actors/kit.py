"""Builds what a plan's choices share: compiled grammars, tool signatures and indexes."""

import json
import random
import string
from dataclasses import dataclass

import anyio

from stepfuse.actors.grammar.compiler import Compiled, Compiler
from stepfuse.actors.grammar.guide import Rule, Rules
from stepfuse.actors.grammar.sources import Grammar
from stepfuse.actors.meters import Meters
from stepfuse.actors.planning import Plan
from stepfuse.actors.proposals.custom import Custom
from stepfuse.actors.proposals.drafter import Drafter
from stepfuse.actors.proposals.echo import Echo, Index, index_of
from stepfuse.actors.proposals.outline import Outline, outline_of
from stepfuse.actors.proposals.pace import Odds
from stepfuse.actors.proposals.prediction import Prediction, Script
from stepfuse.actors.proposals.trial import Source
from stepfuse.actors.served import Served
from stepfuse.actors.text.sorter import Sorter
from stepfuse.actors.tools.grammar import calls_grammar
from stepfuse.actors.tools.parameters import Signature, signature
from stepfuse.actors.tools.reader import CallReader
from stepfuse.actors.tools.syntax import Syntax
from stepfuse.actors.types import Propose
from stepfuse.config.errors import RequestError
from stepfuse.config.presets import Composition
from stepfuse.config.settings import GrammarSettings


@dataclass
class Kit:
    plan: Plan
    served: Served
    rules: Rules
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
    def syntax(self) -> Syntax:
        return self.served.template.syntax

    @property
    def restless(self) -> bool:
        """Its first steps will probably bring more than the token that was sampled."""
        composition, bound = self.composition, self.rules.content or self.rules.must_call
        jumps = bound and (composition.grammar_jump or composition.grammar_proposals)
        return bool(jumps or self.propose or self.prediction or composition.draft)

    def sorter(self, choice: int) -> Sorter:
        def name_call(index: int) -> str:
            # Nine letters or digits, which is all that Mistral's templates take back.
            draw = random.Random(f"{self.plan.nonce} {choice} {index}")
            return "".join(draw.choices(string.ascii_letters + string.digits, k=9))

        calls = CallReader(self.syntax, self.signatures, name_call) if self.signatures else None
        return Sorter(self.rules, self.plan.stops, self.plan.drop_leading_space, calls)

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
        self._draft_odds = Odds(0.7, weight=4, memory=64)

    async def kit(self, plan: Plan, propose: Propose | None) -> Kit:
        served, tools, template = self._served, plan.tools, self._served.template
        composition = served.traits.composition
        content = None
        if plan.grammar:
            self._grammars.check_size(plan.grammar.text, plan.grammar.field)
            content = await self._grammars.compile(plan.grammar, plan.whitespace)
        signatures, calls = await self._calls(plan)
        rules = Rules(
            served.vocabulary,
            reasoning=template.reasoning if plan.reasoning != "no" else None,
            reasoning_is_open=plan.reasoning == "open",
            reasoning_budget=plan.max_reasoning_tokens,
            content=content,
            call_start=template.call_start if tools else None,
            calls=calls,
            must_call=bool(tools and tools.required),
            fills=tuple(Rule(rule.after.encode(), rule.text.encode()) for rule in plan.fill),
        )
        kit = Kit(plan, served, rules, signatures, self._draft_odds, self._meters, propose)
        if (
            plan.prediction
            or composition.echo
            or (composition.grammar_proposals and (content or calls))
        ):
            await anyio.to_thread.run_sync(self._index, kit, limiter=self._workers)
        return kit

    async def _calls(self, plan: Plan) -> tuple[list[Signature], Compiled | None]:
        if not (tools := plan.tools):
            return [], None
        syntax, vocabulary = self._served.template.syntax, self._served.vocabulary

        def grammar(signatures: list[Signature], field: str) -> Grammar:
            return Grammar(
                "lark", calls_grammar(signatures, syntax, tools.parallel, vocabulary), field
            )

        def prepare() -> tuple[list[Signature], Grammar]:
            signatures = [signature(function, syntax) for function in tools.functions]
            return signatures, grammar(signatures, "tools")

        self._grammars.check_size("".join(function.schema for function in tools.functions), "tools")
        signatures, whole = await anyio.to_thread.run_sync(
            prepare, abandon_on_cancel=True, limiter=self._workers
        )
        try:
            return signatures, await self._grammars.compile(whole)
        except RequestError as error:
            for each in (
                signatures if error.code != "grammar_limit" else ()
            ):  # to name the one at fault
                await self._grammars.compile(grammar([each], each.field))
            raise

    def _index(self, kit: Kit) -> None:
        plan, composition = kit.plan, kit.composition
        kit.prediction = Script(plan.prediction) if plan.prediction else None
        kit.echo = index_of(plan.prompt) if composition.echo else None
        if composition.grammar_proposals and (plan.grammar or plan.tools):
            schemas = [each.schema for each in kit.signatures if not kit.syntax.pairs]
            compact = kit.syntax.compact
            if plan.grammar and plan.grammar.kind == "json":
                schemas.insert(0, json.loads(plan.grammar.text))
                compact = plan.whitespace == "compact"
            kit.outline = outline_of(schemas, compact, self._served.vocabulary)
