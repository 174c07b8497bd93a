"""What the input processor makes of a request."""

import random
import string
from dataclasses import dataclass
from typing import NamedTuple

from stepfuse.actors.chat.filters import Stops
from stepfuse.actors.chat.parser import ReplyParser
from stepfuse.actors.chat.tools.grammar import Signature
from stepfuse.actors.chat.tools.reader import CallReader
from stepfuse.actors.chat.tools.syntax import Syntax
from stepfuse.actors.checkpoints.checkpoint import Checkpoint
from stepfuse.actors.grammar.sources import Parse
from stepfuse.actors.grammar.state import Rules
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.plan import Plan
from stepfuse.actors.proposers.custom import CustomProposer
from stepfuse.actors.proposers.drafts import DraftHistory, DraftProposer
from stepfuse.actors.proposers.echo import EchoProposer
from stepfuse.actors.proposers.grammar import GrammarProposer
from stepfuse.actors.proposers.index import TokenIndex
from stepfuse.actors.proposers.prediction import PredictionProposer
from stepfuse.actors.proposers.proposal import Proposer
from stepfuse.actors.types import Propose
from stepfuse.config.presets import Composition
from stepfuse.runtime.engine.messages import Open


@dataclass
class PreparedPrompt:
    """One prompt's plan, with the compiled grammars and indexes that its choices share."""

    plan: Plan
    model: ModelInfo
    rules: Rules
    stops: Stops
    syntax: Syntax | None
    signatures: list[Signature]
    draft_history: DraftHistory
    metrics: Metrics
    propose: Propose | None
    rows: list[Open]
    """The message that opens each choice's row."""
    prediction: TokenIndex | None = None
    echo: TokenIndex | None = None
    outline: TokenIndex | None = None

    @property
    def composition(self) -> Composition:
        return self.model.composition

    @property
    def expects_speculation(self) -> bool:
        """Its first steps will probably bring more than the token that was sampled."""
        composition, bound = self.composition, self.rules.content or self.rules.must_call
        speculates = composition.grammar_jump or composition.grammar_proposals or composition.draft
        return bool(bound and speculates) or self.always_proposes

    @property
    def always_proposes(self) -> bool:
        return bool(self.propose or self.prediction)

    def parser(self, choice: int) -> ReplyParser:
        def name_call(index: int) -> str:
            # Nine letters or digits, which is all that Mistral's templates take back.
            draw = random.Random(f"{self.plan.nonce} {choice} {index}")
            return "".join(draw.choices(string.ascii_letters + string.digits, k=9))

        calls = None
        if self.syntax and self.signatures:
            calls = CallReader(self.syntax, self.signatures, self.rules.vocabulary, name_call)
        return ReplyParser(self.rules, self.stops, self.plan.drop_leading_space, calls)

    def drafter(self) -> DraftProposer | None:
        draft, most = self.composition.draft, self.model.most_proposed
        return DraftProposer(draft, self.draft_history, most) if draft else None

    def proposers(self, drafter: DraftProposer | None) -> list[Proposer]:
        """Makes one choice's proposers, with the likeliest to be right first."""
        vocabulary, length = self.rules.vocabulary, len(self.plan.prompt)
        proposers: list[Proposer | None] = [
            CustomProposer(self.propose, vocabulary.size) if self.propose else None,
            PredictionProposer(self.prediction, length) if self.prediction else None,
            EchoProposer(self.echo, length) if self.echo is not None else None,
            drafter,
            GrammarProposer(self.outline, vocabulary, length) if self.outline else None,
        ]
        return [proposer for proposer in proposers if proposer]


class PreparedRequest(NamedTuple):
    """All that request actors need to begin, whether the request is new or resumed."""

    start: Checkpoint
    prompts: list[PreparedPrompt]
    """One for each of the checkpoint's plans."""
    parse: Parse | None
    """Turns a reply's text into the Python type that was its grammar."""
