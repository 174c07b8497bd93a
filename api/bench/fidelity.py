"""How far a target's KV scheme moves the model's distribution, on a fixed text."""

import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.models.loading import load
from stepfuse.config.errors import StepfuseError
from stepfuse.config.loading import Config

_TOKENS = 1024


def measured(settings: Path) -> tuple[np.ndarray, float]:
    """Logprobs `[tokens, vocabulary]` and KV bytes a token, from a process of its own."""
    out = settings.with_suffix(".npz")
    command = [sys.executable, "-m", __name__, str(settings), str(out)]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise StepfuseError(f"measuring fidelity failed:\n{done.stderr[-2000:]}")
    with np.load(out) as stored:
        found = stored["logprobs"], float(stored["token_bytes"])
    out.unlink()
    return found


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """KL in nats, as the mean over positions."""
    return float((np.exp(reference) * (reference - other)).sum(axis=1, dtype=np.float64).mean())


def _score(config: Config, out: str) -> None:
    with load(config) as (engine, (model, _)):
        from stepfuse.runtime.engine.scoring import teacher_forced

        if not (isinstance(model, ModelInfo) and model.generates):
            sys.exit("--fidelity needs a model that generates text")
        # Python's own manual: prose and code that every installation has.
        tokens = model.vocabulary.encode(topics["execmodel"] + topics["compound"], True)
        logprobs, token_bytes = teacher_forced(engine, tokens[: min(_TOKENS, model.max_context)])
    np.savez(out, logprobs=logprobs, token_bytes=token_bytes)


if __name__ == "__main__":
    _score(Config.load(sys.argv[1]), sys.argv[2])
