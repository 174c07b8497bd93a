# Run these as `uv run just RECIPE`.

model := "HuggingFaceTB/SmolLM2-135M-Instruct"

# Everything that CI runs.
check: lint test

lint:
    ruff check
    ruff format --check
    mypy
    lint-imports

test *arguments:
    pytest {{ arguments }}

format:
    ruff check --fix
    ruff format

serve *arguments:
    stepfuse serve {{ model }} --preset auto {{ arguments }}

# stepfuse over HTTP, beside mlx_lm.server, and beside llama-server if that is on PATH.
# Echo is off, or it would feast on the repetitive replies to random words.
bench *arguments:
    stepfuse bench {{ model }} --preset auto --set composition.echo=false --target http \
        $(command -v llama-server >/dev/null && echo --target llama.cpp) \
        --target mlx-lm --target mlx-lm-stock {{ arguments }}

# Checks a tiny model of each of mlx-lm's architectures, and rewrites the table in docs/models.md.
architectures *names:
    cd tests && python -m support.architectures {{ names }}

# Installs the wheel, and then the git URL, outside the checkout, and generates text with each.
check-install:
    #!/usr/bin/env bash
    set -euo pipefail
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    uv build --quiet --out-dir "$scratch"
    cd "$scratch"
    for source in ./*.whl "git+file://{{ justfile_directory() }}"; do
        uv venv --quiet --clear env
        uv pip install --quiet --python env "$source"
        env/bin/stepfuse generate {{ model }} "What is the capital of France?" --temperature 0 | grep Paris
    done
