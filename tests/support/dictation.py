"""Feeds a text through a request's masks and parser, as if a model wrote it."""

import json
from types import SimpleNamespace

import anyio
from mlx_lm.utils import load_tokenizer

from stepfuse import Request
from stepfuse.actors.chat.format import ChatFormat
from stepfuse.actors.chat.template import Template
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.actors.inputs.compiling import PromptCompiler
from stepfuse.actors.inputs.planning import plans
from stepfuse.actors.output import joined_calls
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.presets import resolve
from stepfuse.config.settings import Settings

ASK = [{"role": "user", "content": "Go."}]


class Forbidden(Exception):
    """A mask doesn't allow the text."""


class Dictation:
    def __init__(self, model):
        self.model_info, self.chat, self.vocabulary = model, model.chat, model.vocabulary
        self._compiler = None

    @classmethod
    def of_tokenizer(cls, folder, eos):
        tokenizer, settings = load_tokenizer(folder), Settings()
        vocabulary = Vocabulary(tokenizer.backend_tokenizer, len(tokenizer), eos)
        chat = ChatFormat(Template(tokenizer, None, False), vocabulary)
        composition = resolve(settings.composition, "cpu")
        return cls(
            SimpleNamespace(
                context="causal",
                max_context=2**20,
                composition=composition,
                vocabulary=vocabulary,
                chat=chat,
                defaults={},
                whitespace="spaced",
                denoising=settings.denoising,
            )
        )

    async def prepared(self, **fields):
        grammars = Settings().grammar
        self._compiler = self._compiler or PromptCompiler(
            self.model_info, grammars, anyio.CapacityLimiter(1), None
        )
        request = Request(**{"messages": ASK} | fields)
        planned, _ = plans([request], self.model_info, [0], {}, [[]])
        return (await self._compiler.compile(planned, [None], [[]]))[0]

    async def read(self, *texts, **fields):
        """The reply's reasoning, content and calls. No token spans two of the texts."""
        prepared = await self.prepared(**fields)
        state, parser, parts = GrammarState(prepared.rules), prepared.parser(0), []
        spellings = self.vocabulary.spellings
        for text in texts:
            rest = text.encode()
            while rest and not parser.stopped:
                mask = await state.mask()
                fitting = [t for t, s in enumerate(spellings) if s and rest.startswith(s)]
                if not (fitting := [token for token in fitting if allows(mask, token)]):
                    raise Forbidden(rest.decode(errors="replace"))
                token = max(fitting, key=lambda t: len(spellings[t]))
                parts.append(parser.feed(state.advance(token)))
                rest = rest[len(spellings[token]) :]
        if not allows(await state.mask(), min(self.vocabulary.eos)):
            raise Forbidden("the end")
        reasoning, content, calls = zip(*parts, parser.flush(state.rest()), strict=True)
        calls = joined_calls(call for some in calls for call in some)
        return (
            "".join(reasoning),
            "".join(content),
            [(c.name, json.loads(c.arguments)) for c in calls],
        )

    async def said(self, *texts, **fields):
        """As `read`, or None if a mask forbids the text."""
        try:
            return await self.read(*texts, **fields)
        except Forbidden:
            return None
