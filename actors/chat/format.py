"""`ChatFormat`: all that is known of how a model chats, found once at load by probing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from stepfuse.actors.chat import instructions, reasoning
from stepfuse.actors.chat.history import AS_TEXT, PLAINEST, Fitting, Fix, paired
from stepfuse.actors.chat.messages import IMAGE, Turn, turns_of
from stepfuse.actors.chat.probing import find_fitting, find_reasoning_field, renders_whole
from stepfuse.actors.chat.reply import Reasoning, ReplyFormat
from stepfuse.actors.chat.template import QUESTION, Template
from stepfuse.actors.chat.tools import families
from stepfuse.actors.chat.tools.learning import TOOLS, learn
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.errors import RequestError, loggable_refusal
from stepfuse.config.log import log

# Arguments of the renderer itself. A request must not set them, least of all its own template.
_RESERVED = {
    *("messages", "conversation", "chat_template", "tools", "documents", "tokenize", "padding"),
    *("add_generation_prompt", "continue_final_message", "truncation", "max_length", "self"),
    *("return_dict", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs", "turns"),
}
_NOT_A_SWITCH = re.compile(r"/(no_)?think(?=[./-]?\w|>)")  # such as src/think.py


class Rendered(NamedTuple):
    prompt: str
    reasoning: Reasoning
    reply: ReplyFormat


class ChatFormat:
    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        self._template, self._vocabulary = template, vocabulary
        self.present = template.present
        found = reasoning.find_format(template)
        ends = [vocabulary.spellings[token].decode(errors="replace") for token in vocabulary.eos]
        learnt = learn(template, ends, found.reasoning.end if found.reasoning else "")
        own_syntax = found.calls or learnt.syntax
        self.shows_tools = learnt.shows_tools
        syntax = own_syntax or families.HERMES
        self.reply = replace(found, calls=syntax)
        self.legacy_reply = ReplyFormat(
            reasoning=reasoning.known_to_mlx_lm(template), calls=learnt.legacy, legacy=True
        )
        """The format of a checkpoint that records none."""
        fixes = Fix(0) if own_syntax else AS_TEXT
        least = Fitting(fixes, syntax, learnt.style, found.reasoning, "reasoning_content")
        # Some templates take less once tools come in, and a plain chat shouldn't pay for that.
        tools = TOOLS if self.shows_tools else []
        with_tools = find_fitting(template, least, tools, with_calls=True)
        without = find_fitting(template, least, (), with_calls=False)
        field = find_reasoning_field(template, with_tools, tools)
        self.tool_fitting = with_tools._replace(reasoning_field=field)
        self.chat_fitting = without._replace(reasoning_field=field)
        self._switches, self._efforts = reasoning.switches(template), reasoning.efforts(template)
        cited = template.attempt(
            [QUESTION], documents=[{"title": "probe title", "text": "probe text"}]
        )
        self._shown_of_documents = [key for key in ("title", "text") if f"probe {key}" in cited]

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """The template's variables for one of `reasoning.EFFORTS`."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": effort != "none"}
        if self._efforts:
            variables["reasoning_effort"] = reasoning.nearest_effort(effort, self._efforts)
        return variables

    def render(
        self,
        messages: Any,
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        continues: bool = False,
        documents: Sequence[dict[str, Any]] = (),
    ) -> Rendered:
        """With `continues`, the last message is the start of the reply."""
        if not self.present:
            problem = "the model has no chat template; send a prompt, or set model.chat_template"
            raise RequestError(problem, "messages")
        variables = dict(variables or {})
        if reserved := sorted(_RESERVED & set(variables)):
            raise RequestError(
                f"chat_template_kwargs can't set {reserved[0]}", "chat_template_kwargs"
            )
        if "enable_thinking" in variables:
            variables = dict.fromkeys(self._switches, variables["enable_thinking"]) | variables
        given = [turns_of(messages), list(tools), variables, list(documents)]
        try:
            turns, tools, variables, documents = self._vocabulary.as_plain_text(given)
        except RecursionError:
            raise loggable_refusal("the request is nested too deeply", "messages") from None
        begun = _begun(turns) if continues else ""
        turns = paired([self._protected(turn) for turn in turns])
        if documents and "text" not in self._shown_of_documents:
            turns = instructions.with_documents(turns, documents)
        elif documents and "title" not in self._shown_of_documents:
            variables["documents"] = [
                _as_text_alone(own, at) for at, own in enumerate(documents, 1)
            ]
        elif documents:
            variables["documents"] = documents
        prompt = self._prompt(turns, tools, variables)
        state, form = self._reasoning_after(prompt), self.reply
        if not begun:
            return Rendered(prompt, state, form)
        if form.reasoning and state == "open":
            prompt += form.reasoning.before_end + form.reasoning.end + form.reasoning.gap
        frame = form.content_starts[0] if form.framed else ""
        return Rendered(prompt + frame + begun, "no", replace(form, begun=True))

    def _prompt(
        self, turns: list[Turn], tools: Sequence[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        with_calls = tools or any(t["role"] == "tool" or "tool_calls" in t for t in turns)
        fitting = self.tool_fitting if with_calls else self.chat_fitting
        plainest = fitting._replace(fixes=PLAINEST, reasoning_field="plain")
        # Probes can't foresee every history and schema, so each rendering is checked too.
        for own, shown in self._ways_to_show(turns, tools, fitting):
            for each in (fitting, plainest):
                whole = len(own) == 1 or renders_whole(self._template, each, own, shown, variables)
                if whole and (prompt := self._template.attempt(each.fit(own), shown, **variables)):
                    return prompt
        prompt = self._template.render(fitting.fit(own), shown, **variables)
        log.warning("the chat template leaves messages out, however they are put")
        return prompt

    def _ways_to_show(
        self, turns: list[Turn], tools: Sequence[dict[str, Any]], fitting: Fitting
    ) -> Iterator[tuple[list[Turn], Sequence[dict[str, Any]]]]:
        """Turns, and the tools for the template. It may refuse a schema that it didn't expect."""
        if self.shows_tools or not tools:
            yield turns, tools
        if self.shows_tools and tools:
            yield turns, list(map(_described, tools))
        if tools:
            tagged = Fix.RESULTS_AS_USER in fitting.fixes
            yield instructions.with_tools(turns, tools, fitting.syntax, tagged), ()

    def _protected(self, turn: Turn) -> Turn:
        """Hides from the template what it would take for a marker or a switch, and cut out."""
        marks, text, disguised = self.reply.reasoning, turn["content"], self._vocabulary.disguised
        if marks and turn["role"] == "assistant":
            # A reply that begins with reasoning has one real end.
            real = text.find(marks.end) + 1 if text.lstrip().startswith(marks.start) else 0
            text = text[:real] + disguised(text[real:], marks.end)
        elif "/no_think" in self._template.source:
            text = _NOT_A_SWITCH.sub(lambda found: disguised(found[0], found[0]), text)
        return turn | {"content": text}

    def _reasoning_after(self, prompt: str) -> Reasoning:
        marks, prompt = self.reply.reasoning, prompt.rstrip()
        if not marks or (prompt.endswith(marks.end) and not self.reply.framed):
            return "no"
        return "open" if prompt.endswith(marks.start) else "may"


def _begun(turns: list[Turn]) -> str:
    """Takes the last turn out, and gives the text that the reply goes on from."""
    last = turns.pop()
    if (
        not turns
        or last["role"] != "assistant"
        or last.keys() & {"tool_calls", "reasoning_content"}
        or IMAGE in last["content"]
    ):
        problem = "a reply can go on only from an assistant's text, after another message"
        raise loggable_refusal(f"continue_final_message: {problem}", "continue_final_message")
    return str(last["content"])


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool with a description, if only an empty one, for each of its parameters."""
    schema = tool["function"]["parameters"]
    given = schema.get("properties")
    properties = {
        name: {"description": ""} | (own if isinstance(own, dict) else {})
        for name, own in (given.items() if isinstance(given, dict) else ())
    }
    return tool | {
        "function": tool["function"] | {"parameters": schema | {"properties": properties}}
    }


def _as_text_alone(document: dict[str, Any], number: int) -> dict[str, Any]:
    """For a template that shows only a document's id and its text."""
    others = [f"{key}: {value}" for key, value in document.items() if key not in ("doc_id", "text")]
    text = "\n".join([*others, str(document.get("text", ""))])
    return {"doc_id": document.get("doc_id", number), "text": text}
