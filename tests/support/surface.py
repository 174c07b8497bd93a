"""The public surface, as a set of lines. A release's lines must all stand in every later one."""

import inspect

import msgspec
import typer

import stepfuse
from stepfuse.actors.stream import Stream
from stepfuse.api.cli import commands as cli
from support.serving import text_string_to_metric_families

# These take or give internal types.
_INTERNAL = {
    *("Runtime.__init__", "Runtime.replay", "Runtime.stream_together"),
    *("Runtime.using", "Runtime.pool", "Runtime.model_info"),
    *("Stream.__init__", "Stream.captured", "Stream.run", "Stream.take", "Stream.done"),
}
_PROTOCOLS = ("__init__", "__aiter__", "__anext__")


def surface(server):
    app = stepfuse.create_app(server.runtime)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        *(line for name in stepfuse.__all__ for line in _python(name, getattr(stepfuse, name))),
        *_python("Stream", Stream),
        *(f"Runtime.{name}" for name in ("config", "stopped") if hasattr(server.runtime, name)),
        *_settings(msgspec.inspect.type_info(stepfuse.Config), ""),
        *_flags(typer.main.get_command(cli.app), "stepfuse"),
        *(f"route {method} {r.path}" for r in app.routes for method in r.methods),
        *(f"capability {key}" for key in server.runtime.capabilities),
        *(
            f"metric {sample.name} {family.type} {sorted(sample.labels)}"
            for family in families
            for sample in family.samples
            if sample.name.startswith("stepfuse")
        ),
    }


def _python(name, value):
    yield name
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    yield from (
        f"{name} is a {base.__name__}" for base in value.__mro__ if issubclass(base, Exception)
    )
    if issubclass(value, msgspec.Struct):
        yield from _parameters(name, value)
    for member, own in inspect.getmembers(value):
        if (member[0] != "_" or member in _PROTOCOLS) and f"{name}.{member}" not in _INTERNAL:
            is_ours = inspect.isroutine(own) and "stepfuse" in str(getattr(own, "__module__", ""))
            if is_ours or not (member[0] == "_" or hasattr(Exception, member)):
                yield f"{name}.{member}{' is async' * inspect.iscoroutinefunction(own)}"
                yield from _parameters(f"{name}.{member}", own) if is_ours else ()


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} needs {[p.name for p in parameters if p.default is p.empty]}"
    for at, parameter in enumerate(parameters):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {at}"
        yield f"{name} takes {parameter.name}{place}"


def _settings(kind, path):
    for each in getattr(kind, "types", [kind]):
        yield from (f"setting {path} takes {value}" for value in getattr(each, "values", ()))
        for field in getattr(each, "fields", ()):
            name = f"{path}.{field.encode_name}".lstrip(".")
            plain = isinstance(field.default, str | int | float)
            yield f"setting {name}{f' = {field.default}' * plain}"
            yield from _settings(field.type, name)


def _flags(command, name):
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for word, own in getattr(command, "commands", {}).items():
        yield from _flags(own, f"{name} {word}")
