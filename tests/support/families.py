"""Chat templates with each family's tool syntax, and the marker tokens that go with them."""

from stepfuse.actors.chat.tools.families import HERMES

_FRAME = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}CALLS{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ lead }}{% endif %}"
)
_EACH = "{% for c in m.tool_calls %}{% set tool_call = c.function %}"
_PAIRS = "{% for k, v in tool_call.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_END = "{% endfor %}"
_NAME, _JSON = "{{ tool_call.name }}", "{{ tool_call.arguments | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
_LINE = "{{ '\n' if not loop.last }}"
_TAGS = ("<tool_call>", "</tool_call>")
_CALLS = {
    "json_tools": (
        f'{_EACH}<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>'
        f"{_LINE}{_END}",
        _TAGS,
    ),
    "qwen3_coder": (
        f"{_EACH}<tool_call>\n<function={_NAME}>\n{_PAIRS}<parameter={{{{ k }}}}>\n{_VALUE}\n"
        f"</parameter>\n{_END}</function>\n</tool_call>{_LINE}{_END}",
        _TAGS,
    ),
    "glm47": (
        f"{_EACH}<tool_call>{_NAME}{_PAIRS}<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}"
        f"</arg_value>{_END}</tool_call>{_END}",
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "minimax_m2": (
        f'<minimax:tool_call>\n{_EACH}<invoke name="{_NAME}">\n{_PAIRS}'
        '<parameter name="{{ k }}">'
        f"{_VALUE}</parameter>\n{_END}</invoke>\n{_END}</minimax:tool_call>",
        (),
    ),
    "mistral": (
        f'[TOOL_CALLS][{_EACH}{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ c.id }}}}"}}'
        f"{_COMMA}{_END}]",
        ("[TOOL_CALLS]",),
    ),
    "pythonic": (
        f"<|tool_call_start|>[{_EACH}{_NAME}({_PAIRS}{{{{ k }}}}={{{{ v | tojson }}}}"
        f"{_COMMA}{_END}){_COMMA}{_END}]<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "gemma4": (
        f"{_EACH}<|tool_call>call:{_NAME}{{{{ '{{' }}}}{_PAIRS}{{{{ k }}}}:"
        """{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}{{ ',' if not loop.last }}"""
        f"{_END}}}<tool_call|>{_END}",
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
}
FAMILIES = [*_CALLS, "builtin"]

_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_CALLS["python_reprs"] = (
    _CALLS["qwen3_coder"][0].replace(_VALUE, "{{ v }}"),
    _TAGS,
)
_CALLS["gemma4_nested"] = (
    f"{_GEMMA_VALUE}{_EACH}<|tool_call>call:{_NAME}{{{{ value(tool_call.arguments) }}}}"
    f"<tool_call|>{_END}",
    _CALLS["gemma4"][1],
)


def family(name):
    """The arguments for `tiny`. Every family can reason."""
    calls, tokens = _CALLS.get(name, (None, ()))
    changes = {"added": (*tokens, "<think>", "</think>"), "vocab_size": 512}
    return changes | ({"template": _FRAME.replace("CALLS", calls)} if calls else {})


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def has_own_syntax(chat):
    """Whether its calls' syntax came from the template. SmolLM3's describes the built-in one."""
    return chat.reply.calls is not HERMES or chat.shows_tools
