"""A tiny seeded model of each architecture in mlx-lm, and a check of it against the stock model.

As a script, it checks them all and rewrites the tables in docs/models.md and docs/distributed.md.
"""

import dataclasses
import json
import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

from stepfuse import ConfigError
from stepfuse.runtime.backends import startup

startup.import_mlx_lm()

import mlx.core as mx  # noqa: E402
import mlx_lm.models  # noqa: E402
from mlx.utils import tree_flatten, tree_map_with_path  # noqa: E402
from mlx_lm.models.cache import make_prompt_cache  # noqa: E402
from mlx_lm.utils import load_model  # noqa: E402

from support.engines import driving, on_ranks  # noqa: E402
from support.models import tokens_for  # noqa: E402
from support.shapes import NESTED, OPTIONAL, REQUIRED, SPECIAL  # noqa: E402


def names():
    found = []
    for module in pkgutil.iter_modules(mlx_lm.models.__path__):
        source = Path(module.module_finder.path, f"{module.name}.py")
        if source.exists() and "\nclass Model(" in source.read_text():
            found.append(module.name)
    return sorted(found, key=str.lower)


def config_of(name):
    module = import_module(f"mlx_lm.models.{name}")
    config = {"model_type": name}
    if name in NESTED:
        inner, _, arguments = NESTED[name].partition(".")
        text = fields_of(getattr(import_module(f"mlx_lm.models.{inner}"), arguments or "ModelArgs"))
        text |= {"model_type": inner} | SPECIAL.get(inner, {}) | SPECIAL.get(name, {})
        return config | {"text_config": text, "vocab_size": text["vocab_size"]}
    return fields_of(module.ModelArgs) | config | SPECIAL.get(name, {})


def fields_of(arguments):
    values = {}
    for field in dataclasses.fields(arguments):
        needed = field.default is field.default_factory is dataclasses.MISSING
        if field.name in OPTIONAL or (needed and field.name in REQUIRED):
            values[field.name] = (REQUIRED | OPTIONAL)[field.name]
    return values


def write(folder, name):
    config, module = config_of(name), import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    assert sum(w.size for _, w in tree_flatten(model.parameters())) < 3e7, "the model isn't tiny"
    random = np.random.default_rng(0)

    def draw(path, weight):
        if not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        noise = mx.array(random.standard_normal(weight.shape, np.float32))
        if path.endswith("A_log"):  # a state should last for dozens of tokens
            return noise / 8 - 3.5
        return weight + noise / 8 if weight.ndim < 2 else noise / max(weight.shape[1:]) ** 0.5

    model.update(tree_map_with_path(draw, model.parameters()))
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(folder, settings=None):
    """Three ragged rows share forwards, and one is long enough to wrap around a window's ring.

    In some steps a row proposes what it sampled in an earlier run, and then a wrong token. Returns
    how the model was served.
    """
    stock, prompts = load_model(folder)[0], [tokens_for(size, size) for size in (3, 37, 350)]
    composition = {"mixed_prefill": True, "mixed_token_budget": 96, "compiled_decode": False}
    with driving(folder, {"composition": composition} | (settings or {})) as driver:
        options = {"ahead": True, "logprobs": 3, "temperature": 1.0}
        guesses, accepted = driver.generate(prompts[1], 10, scope="apart", **options), 0
        rows = {driver.start(prompt, **options): (prompt, []) for prompt in prompts}
        for step in range(6):
            for row, outcome in driver.settle().items():
                rows[row][1].extend(outcome.logprobs)
                right = guesses[len(rows[row][1]) :][: 2 * (rows[row][0] is prompts[1])]
                proposed = (*right, 7, 8) if (step + row) % 3 else ()
                driver.send(row, outcome.tokens[-1:], proposed=proposed, ahead=not proposed)
                accepted += outcome.rejected_at
        assert accepted, "no proposal was accepted"
        forward = driver.engine.target.runner.forward
        served = "packed" if driver.info.packed else "grouped" if forward.own.mask_axes else "alone"
    for prompt, entries in rows.values():
        tokens = prompt + [entry.token for entry in entries[:-1]]
        logits = stock(mx.array([tokens]), cache=make_prompt_cache(stock))[0, len(prompt) - 1 :]
        want = np.array(logits - mx.logsumexp(logits, axis=1, keepdims=True))
        assert want[:, :400].std() > 0.01, "the logits say nothing"
        for entry, expected in zip(entries, want, strict=True):
            ids, values = zip((entry.token, entry.logprob), *entry.top, strict=True)
            assert np.abs(values - expected[list(ids)]).max() < 2e-3, "the logprobs differ"
    return served


def sweep(chosen, settings=None):
    results = {}
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            stage = "untested"
            try:
                stock = load_model(write(Path(folder), name))[0]
                mx.eval(stock(mx.array([[1, 2, 3]]), cache=make_prompt_cache(stock)))
                stage = "failed"
                stage = check(Path(folder), settings)
            except ConfigError:
                stage = "refused" if settings else stage
            except (Exception, SystemExit) as error:
                print(name, stage, repr(error)[:330], file=sys.stderr)
        results.setdefault(stage, []).append(name)
    return results


def table(results):
    meanings = {
        "packed": "Packed",
        "grouped": "Own caches, decode rows grouped",
        "alone": "Own caches, one row at a time",
        "failed": "Refused or wrong",
        "untested": "No tiny stock model could be made",
    }
    lines = ["| Result | Count | Architectures |", "|---|---|---|"]
    for key, meaning in meanings.items():
        if own := results.get(key):
            lines.append(f"| {meaning} | {len(own)} | {', '.join(own)} |")
    return "\n".join(lines)


def table_of_ranks(packed):
    """A refusal is the product's own word. Anything else that goes wrong is listed apart."""
    lines = ["| Mode | Result | Count | Architectures |", "|---|---|---|---|"]
    for mode, unlisted in (("pipeline", "packed"), ("tensor", "refused")):
        for key, own in sweep(packed, on_ranks(mode)).items():
            listed = "all others" if key == unlisted else ", ".join(own)
            lines.append(f"| {mode} | {key.replace('packed', 'works')} | {len(own)} | {listed} |")
    return "\n".join(lines)


if __name__ == "__main__":
    found = sweep(sys.argv[1:] or names())
    tables = {"models": table(found), "distributed": table_of_ranks(found.get("packed", []))}
    for name, text in tables.items():
        print(text)
        if not sys.argv[1:]:
            page, mark = Path(__file__).parents[2] / "docs" / f"{name}.md", "<!-- sweep -->"
            before, _, after = page.read_text().split(mark)
            page.write_text(f"{before}{mark}\n{text}\n{mark}{after}")
