"""The prompt that asks a language model whether a document answers a query."""

from stepfuse.actors.chat.template import Template
from stepfuse.actors.inputs.tokenizing import tokenized
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.errors import ModelError

_QUERY, _DOCUMENT = "probe query", "probe document"

# Qwen3-Reranker was trained on these words, and its first release doesn't have them in its files.
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_LEAD = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: "
)
_QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class JudgingPrompt:
    """It is the model's chat template if that has the roles `query` and `document`."""

    def __init__(self, template: Template, vocabulary: Vocabulary, model_type: str) -> None:
        self._template, self._vocabulary = template, vocabulary
        probe = template.attempt(_turns("", _QUERY), add_generation_prompt=False)
        self._is_own = '"document"' in template.source.replace("'", '"') and _DOCUMENT in probe
        if not (self._is_own or model_type == "qwen3"):
            raise ModelError(
                "a language model that reranks needs a chat template with the roles query and "
                "document; set model.chat_template"
            )

    def around(self, instruction: str, query: str) -> tuple[str, list[int]]:
        """Returns the text before a document, and the tokens after it."""
        instruction, query = self._vocabulary.as_plain_text([instruction, query])
        lead, closing = _QWEN_LEAD.format(instruction or _QWEN_INSTRUCTION, query), _QWEN_CLOSING
        if self._is_own:
            given = (self._vocabulary.disguised(text, _DOCUMENT) for text in (instruction, query))
            whole = self._template.render(_turns(*given), add_generation_prompt=False)
            lead, _, closing = whole.partition(_DOCUMENT)
        return lead, self._vocabulary.encode(closing)

    def encode(self, lead: str, document: str, most: int) -> list[int]:
        """It stops soon after `most` tokens. A control token's name in the document is text."""
        text = lead + self._vocabulary.as_plain_text(document)
        return tokenized(text, self._vocabulary, False, most)


def _turns(instruction: str, query: str) -> list[dict[str, str]]:
    turns = [("system", instruction)] * bool(instruction)
    turns += [("query", query), ("document", _DOCUMENT)]
    return [{"role": role, "content": text} for role, text in turns]
