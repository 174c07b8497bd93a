"""What coding agents send, in outline, and a tiny model that always begins by reasoning."""

from support.families import family

_DRAFT = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
READ = _DRAFT | {
    "type": "object",
    "properties": {
        "path": {"type": "string", "maxLength": 6, "description": "The file to read"},
        "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 99, "default": 9},
    },
    "required": ["path"],
}
FETCH = _DRAFT | {
    "type": "object",
    "properties": {
        "url": {"type": "string", "format": "uri"},
        "headers": {"type": "object", "propertyNames": {"type": "string"}},
        "retries": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    },
    "required": ["url"],
}


def thinker():
    """The arguments for `tiny`. Its template shows earlier reasoning too."""
    changes = family("json_tools")
    opening = "{{ '' if enable_thinking is false else '<think>' }}"
    template = changes["template"].replace("{{ lead }}", opening)
    template = template.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    return changes | {"template": template}


def prompt_of(server, monkeypatch):
    """A function that gives the text of the last prompt that was rendered."""
    chat, seen = server.runtime.model_info.chat, []
    render = chat.render
    monkeypatch.setattr(chat, "render", lambda *given: seen.append(render(*given)) or seen[-1])
    return lambda: seen[-1].prompt
