"""Feeds a text through a request's masks and parser, as if a model wrote it."""

import json
from types import SimpleNamespace

import anyio
from mlx_lm.utils import load_tokenizer

from stepfuse import Request
from stepfuse.actors.chat.format import ChatFormat
from stepfuse.actors.chat.template import Template
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.state import Guide
from stepfuse.actors.inputs.model_info import Served
from stepfuse.actors.inputs.planning import plan
from stepfuse.actors.inputs.prepared import Outfitter
from stepfuse.actors.output import joined_calls
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.presets import resolve
from stepfuse.config.settings import Settings

ASK = [{"role": "user", "content": "Go."}]


class Forbidden(Exception):
    """A mask doesn't allow the text."""


class Dictation:
    def __init__(self, served):
        self.served, self.chat, self.vocabulary = served, served.chat, served.vocabulary
        self._outfitter = None

    @classmethod
    def of_tokenizer(cls, folder, eos):
        tokenizer, settings = load_tokenizer(folder), Settings()
        vocabulary = Vocabulary(tokenizer.backend_tokenizer, len(tokenizer), eos)
        chat = ChatFormat(Template(tokenizer, None, False), vocabulary)
        composition = resolve(settings.composition, "cpu")
        traits = SimpleNamespace(context="causal", max_context=2**20, composition=composition)
        return cls(Served(traits, vocabulary, chat, {}, "spaced", "", None, settings.denoising))

    async def kit(self, **fields):
        grammars = Settings().grammar
        self._outfitter = self._outfitter or Outfitter(
            self.served, grammars, anyio.CapacityLimiter(1), None
        )
        request = Request(**{"messages": ASK} | fields)
        return await self._outfitter.kit(plan(request, self.served, 0, {}, [])[0], None)

    async def read(self, *texts, **fields):
        """The reply's reasoning, content and calls. No token spans two of the texts."""
        kit = await self.kit(**fields)
        guide, parser, parts = Guide(kit.rules), kit.parser(0), []
        spellings = self.vocabulary.spellings
        for text in texts:
            rest = text.encode()
            while rest and not parser.stopped:
                mask = await guide.mask()
                fitting = [t for t, s in enumerate(spellings) if s and rest.startswith(s)]
                if not (fitting := [token for token in fitting if allows(mask, token)]):
                    raise Forbidden(rest.decode(errors="replace"))
                token = max(fitting, key=lambda t: len(spellings[t]))
                parts.append(parser.feed(guide.advance(token)))
                rest = rest[len(spellings[token]) :]
        if not allows(await guide.mask(), min(self.vocabulary.eos)):
            raise Forbidden("the end")
        reasoning, content, calls = zip(*parts, parser.flush(guide.rest()), strict=True)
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
