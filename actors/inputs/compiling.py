"""Compiles a prompt's grammar and tool schemas once, for all of its choices."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import anyio

from stepfuse.actors.chat.filters import Stops
from stepfuse.actors.chat.reply import StageBuilder
from stepfuse.actors.chat.tools.compiling import ToolCompiler
from stepfuse.actors.chat.tools.grammar import CallGrammar
from stepfuse.actors.grammar.bursts import burst_ends
from stepfuse.actors.grammar.compiler import Compiler
from stepfuse.actors.grammar.state import Rule, Rules
from stepfuse.actors.grammar.turns import Turns
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.prepared import PreparedPrompt
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.plan import Plan
from stepfuse.actors.proposers.drafts import DraftHistory
from stepfuse.actors.proposers.echo import echo_index
from stepfuse.actors.proposers.grammar import outline_of
from stepfuse.actors.proposers.prediction import prediction_index
from stepfuse.actors.types import Propose
from stepfuse.config.settings import GrammarSettings
from stepfuse.runtime.engine.messages import Open

T = TypeVar("T")


class PromptCompiler:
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
        self._draft_history = DraftHistory()

    async def compile(
        self, plans: list[Plan], proposers: list[Propose | None], rows: list[list[Open]]
    ) -> list[PreparedPrompt]:
        """A plan that differs from the one before only in its prompt shares all that it can."""
        prompts: list[PreparedPrompt] = []
        turns = Turns()
        for plan, propose, own in zip(plans, proposers, rows, strict=True):
            if prompts and plan.differs_only_in_prompt(prompts[-1].plan):
                prompts.append(replace(prompts[-1], plan=plan, propose=propose, rows=own))
            else:
                prompts.append(await self._compiled(plan, propose, own, turns))
            await turns.take()
        if self._model.composition.echo:
            await self._off_loop(partial(_index_for_echo, prompts))
        return prompts

    async def _compiled(
        self, plan: Plan, propose: Propose | None, rows: list[Open], turns: Turns
    ) -> PreparedPrompt:
        model, tools, composition = self._model, plan.tools, self._model.composition
        reply = plan.reply or model.chat.legacy_reply
        content, calls = None, None
        if plan.grammar:
            self._grammars.check_size(plan.grammar.text, plan.grammar.field)
            content = await self._grammars.compile(plan.grammar, plan.whitespace)
        if tools and reply.calls:
            writer = CallGrammar(reply.calls, tools.parallel, reply.legacy, model.vocabulary)
            calls = await self._tools.compile(tools, writer)
        stages = self._stages.build(reply, plan.reasoning, tools, content is not None)
        unbuilt = (Rule(rule.after, rule.text, model.vocabulary) for rule in plan.fill)
        fills = await self._off_loop(lambda: tuple(unbuilt)) if plan.fill else ()
        triggers, ends = [rule.after for rule in fills], plan.eos | plan.stop_tokens
        find_ends = partial(burst_ends, model.vocabulary, stages.exits, triggers, ends)
        scans = fills or any(stages.exits.values())
        rules = Rules(
            model.vocabulary,
            stages,
            eos=plan.eos,
            stop_tokens=plan.stop_tokens,
            min_tokens=plan.min_tokens,
            reasoning_budget=plan.max_reasoning_tokens,
            content=content,
            calls=calls.grammar if calls else None,
            must_call=bool(tools and tools.required),
            fills=fills,
            burst_ends=await self._off_loop(find_ends) if scans else find_ends(),
            turns=turns,
        )
        signatures = calls.signatures if calls else []
        prepared = PreparedPrompt(
            plan,
            model,
            rules,
            Stops(plan.stops),
            reply.calls,
            signatures,
            self._draft_history,
            self._metrics,
            propose,
            rows,
        )
        if plan.prediction or (composition.grammar_proposals and (content or calls)):
            await self._off_loop(partial(self._index, prepared))
        return prepared

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, limiter=self._workers)

    def _index(self, prepared: PreparedPrompt) -> None:
        plan, composition = prepared.plan, prepared.composition
        prepared.prediction = prediction_index(plan.prediction) if plan.prediction else None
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


def _index_for_echo(prompts: list[PreparedPrompt]) -> None:
    for prepared in prompts:
        prepared.echo = echo_index(prepared.plan.prompt)
