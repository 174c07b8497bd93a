"""Turns texts, and pairs of a query and a document, into the tokens of rows."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from stepfuse.actors.checks import checked
from stepfuse.actors.inputs.prompts import check_unicode
from stepfuse.actors.inputs.totals import check_tokens
from stepfuse.actors.limits import max_characters
from stepfuse.actors.retrieval.judging import JudgingPrompt
from stepfuse.actors.retrieval.requests import EmbedRequest, RerankRequest
from stepfuse.config.errors import RequestError, loggable_refusal
from stepfuse.runtime.cache.prefixes import Tokens
from stepfuse.runtime.models.pooling_spec import PoolingSpec

# A tokenizer takes over 100 bytes of memory for each character that it is given at once.
_CHARACTERS_AT_ONCE = 2**20
# A long text is read only until it has this many more tokens than fit, so that no word is cut.
_SPARE_TOKENS = 128
_CHARACTERS_A_TOKEN = 8


class PooledInput(NamedTuple):
    tokens: Tokens
    start: int = 0
    """The first that is pooled."""
    second_text: int | None = None


class _Frame(NamedTuple):
    """The tokens that a tokenizer puts around a text, or around a pair."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    second_type_at: int | None
    """Where in `middle` the tokens of the second type begin, if it has such a type."""

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


class PoolingInputs:
    """Safe to share between threads. Its methods are slow, and raise RequestError."""

    def __init__(
        self,
        spec: PoolingSpec,
        tokenizer: Tokenizer,
        sizes: tuple[int, int],
        judging: JudgingPrompt | None,
    ) -> None:
        """`sizes` are the model's vocabulary, and the most tokens in one input."""
        self.spec, (self._vocabulary, self.max_tokens) = spec, sizes
        self._tokenizer, self._judging = tokenizer, judging
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._frame = _frame(tokenizer, is_pair=spec.kind == "rerank")

    def for_embedding(self, request: EmbedRequest) -> list[PooledInput]:
        frame, limit, prompt = self._frame, self._limit(request), self._prompt(request)
        room = self._room(limit, frame.size)
        texts = {at: each for at, each in enumerate(request.texts) if isinstance(each, str)}
        encoded = self._encoded({f"texts[{at}]": prompt + t for at, t in texts.items()}, limit)
        skipped = 0
        if prompt and not self.spec.include_prompt:
            skipped = len(frame.opening) + len(next(self._encoded({"prompt_name": prompt}, limit)))
        inputs, total = [], 0
        for at, given in enumerate(request.texts):
            field = f"texts[{at}]"
            if at in texts:
                own = next(encoded)
                self._check_length(len(own) + frame.size, field, request, are_all=False)
                ids = [*frame.opening, *own[:room], *frame.closing] if given else []
            else:
                ids = self._given_ids(given, field, request)
            check_tokens(total := total + len(ids), self.max_tokens, "texts")
            inputs.append(self._input(ids, field, skipped * (at in texts)))
        return inputs

    def for_rerank(self, request: RerankRequest) -> list[PooledInput]:
        if not request.query:
            raise loggable_refusal("query: is empty", "query")
        documents = {f"documents[{at}]": text for at, text in enumerate(request.documents)}
        pairs = self._judged if self._judging else self._paired
        inputs, total = [], 0
        for field, (ids, second) in zip(documents, pairs(request, documents), strict=True):
            check_tokens(total := total + len(ids), self.max_tokens, "documents")
            inputs.append(self._input(ids, field, 0)._replace(second_text=second))
        return inputs

    def _paired(
        self, request: RerankRequest, documents: dict[str, str]
    ) -> Iterator[tuple[list[int], int | None]]:
        """For a cross-encoder. Yields the tokens, and where those of the second type begin."""
        if request.instruction is not None:
            raise loggable_refusal("instruction: this reranker takes none", "instruction")
        frame, limit = self._frame, self._limit(request)
        room = self._room(limit, frame.size)
        query = next(self._encoded({"query": self.spec.default_prompt + request.query}, limit))
        self._check_length(len(query) + frame.size, "query", request, are_all=False)
        for field, whole in zip(documents, self._encoded(documents, limit), strict=True):
            own = whole[: request.max_tokens_per_doc]
            self._check_length(len(query) + len(own) + frame.size, field, request, are_all=False)
            # The longer text is cut first, as transformers does it.
            shorter = min(len(query), len(own), room // 2)
            kept = shorter if len(query) <= len(own) else room - shorter
            first = [*frame.opening, *query[:kept]]
            ids = [*first, *frame.middle, *own[: room - min(kept, len(query))], *frame.closing]
            yield ids, None if frame.second_type_at is None else len(first) + frame.second_type_at

    def _judged(
        self, request: RerankRequest, documents: dict[str, str]
    ) -> Iterator[tuple[list[int], None]]:
        """For a language model. Only the document is cut, so that the prompt keeps its end."""
        assert self._judging
        judging, limit = self._judging, self._limit(request)
        self._check_text(request.query, "query")
        self._check_text(instruction := request.instruction or "", "instruction")
        lead, closing = judging.around(instruction or self.spec.default_prompt, request.query)
        before, room = len(judging.encode(lead.rstrip(" "), "", limit)), limit - len(closing)
        if before >= room:
            raise _too_long("query", f"with its prompt, it fills the {limit} tokens of an input")
        for field, text in documents.items():
            self._check_text(text, field)
            ids = judging.encode(lead, text, limit)
            del ids[before + (request.max_tokens_per_doc or len(ids)) :]
            self._check_length(len(ids) + len(closing), field, request, are_all=False)
            yield ids[:room] + closing, None

    def _given_ids(self, given: Any, field: str, request: EmbedRequest) -> list[int]:
        """They are taken as they are. If they are cut, they keep the tokenizer's closing ones."""
        ids, limit = checked(given, list[int], field), self._limit(request)
        if request.prompt_name is not None:
            raise loggable_refusal("prompt_name: it needs texts, and not token ids", "prompt_name")
        if outside := [each for each in ids if not 0 <= each < self._vocabulary][:1]:
            raise RequestError(
                f"{field}: the token {outside[0]} is not among this model's {self._vocabulary}. "
                "Send text: LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False",
                field,
            )
        self._check_length(len(ids), field, request, are_all=True)
        closing = self._frame.closing
        closing = closing if ids[len(ids) - len(closing) :] == closing else []
        return ids if len(ids) <= limit else ids[: self._room(limit, len(closing))] + closing

    def _input(self, ids: list[int], field: str, skipped: int) -> PooledInput:
        if len(ids) <= skipped:
            raise loggable_refusal(f"{field}: is empty", field)
        if max(ids) >= self._vocabulary:
            name = self._tokenizer.id_to_token(max(ids))
            raise RequestError(f"{field}: the model has no embedding for {name!r}", field)
        only_last = self.spec.modes == ("lasttoken",)
        return PooledInput(array("i", ids), len(ids) - 1 if only_last else skipped)

    def _encoded(self, texts: dict[str, str], limit: int) -> Iterator[list[int]]:
        """Yields each field's tokens. Of a text with over `limit`, only some more than that."""
        group: list[str] = []
        size, characters = 0, _CHARACTERS_A_TOKEN * (limit + _SPARE_TOKENS)
        for at, (field, text) in enumerate(texts.items(), 1):
            self._check_text(text, field)
            group.append(text.lower() if self.spec.lower_case else text)
            size += min(len(text), characters)
            if size > _CHARACTERS_AT_ONCE or at == len(texts):
                starts = self._encode([each[:characters] for each in group])
                for whole, ids in zip(group, starts, strict=True):
                    read = characters
                    while read < len(whole) and len(ids) < limit + _SPARE_TOKENS:
                        (ids,) = self._encode([whole[: (read := 2 * read)]])
                    yield ids
                group, size = [], 0

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [e.ids for e in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _prompt(self, request: EmbedRequest) -> str:
        name, prompts = request.prompt_name, self.spec.prompts
        if name is not None and name not in prompts:
            raise loggable_refusal(
                f"prompt_name: the model has {', '.join(prompts)}", "prompt_name"
            )
        return self.spec.default_prompt if name is None else prompts[name]

    def _limit(self, request: EmbedRequest | RerankRequest) -> int:
        return min(request.max_tokens or self.max_tokens, self.max_tokens)

    def _room(self, limit: int, taken: int) -> int:
        if limit <= taken:
            problem = f"max_tokens: the tokenizer adds {taken} tokens, so no text is left"
            raise loggable_refusal(problem, "max_tokens")
        return limit - taken

    def _check_text(self, text: str, field: str) -> None:
        if len(text) > (most := max_characters(self.max_tokens)):
            raise _too_long(field, f"it has over {most} characters, the most that are read")
        check_unicode(text, field)

    def _check_length(
        self, count: int, field: str, request: EmbedRequest | RerankRequest, are_all: bool
    ) -> None:
        """Unless they `are_all`, a count far over the limit is only that of a text's start."""
        cuts = request.truncate or request.max_tokens or getattr(request, "max_tokens_per_doc", 0)
        if count > self.max_tokens and not cuts:
            least = "" if are_all or count < self.max_tokens + _SPARE_TOKENS else "at least "
            paired = " with the query" * field.startswith("documents")
            raise _too_long(
                field,
                f"it has {least}{count} tokens{paired}, and the model takes {self.max_tokens}; "
                "shorten it, or set truncate to true",
            )


def _too_long(field: str, problem: str) -> RequestError:
    return loggable_refusal(f"{field}: {problem}", field, "context_length_exceeded")


def _frame(tokenizer: Tokenizer, is_pair: bool) -> _Frame:
    probe = tokenizer.encode("a", "b" if is_pair else None)
    ids, own = probe.ids, [at for at, added in enumerate(probe.special_tokens_mask) if not added]
    if not is_pair:
        return _Frame(ids[: own[0]], [], ids[own[-1] + 1 :], None)
    end = own[len(tokenizer.encode("a", add_special_tokens=False).ids) - 1] + 1
    middle = ids[end : next(at for at in own if at >= end)]
    second = probe.type_ids.index(1) - end if 1 in probe.type_ids else None
    return _Frame(ids[: own[0]], middle, ids[own[-1] + 1 :], second)
