# Run these as `uv run just RECIPE`.

model := "HuggingFaceTB/SmolLM2-135M-Instruct"

# Everything that CI runs.
check: lint test

lint:
    ruff check
    ruff format --check
    mypy
    lint-imports

# Each worker has one thread for its products, or they would spin on each other's cores.
test *arguments:
    cd tests && python -m support.preamble
    OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
        -m "not slow" {{ arguments }}

# The few tests that CI has no time for: a short soak, a real vision model, and long benchmarks.
test-slow: (test "-m" "slow")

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

# just route --worker-urls URL URL
# It gives up on a worker sooner than on a request, so that a retry reaches another.
[doc("vllm-router in front of running workers")]
route *arguments:
    exec vllm-router --policy cache_aware --worker-startup-check-interval 1 \
        --health-check-interval-secs 5 --cb-failure-threshold 3 {{ arguments }}

# Two workers on this machine, behind vllm-router on port 30000.
cluster *arguments:
    #!/usr/bin/env bash
    set -euo pipefail
    trap 'kill $(jobs -p)' EXIT
    for port in 8001 8002; do
        stepfuse serve {{ model }} --preset auto --port $port {{ arguments }} &
    done
    just route --worker-urls http://127.0.0.1:8001 http://127.0.0.1:8002

# 256 unruly clients against four tiny models. Fails on a 5xx, a request that never ends, or a leak.
soak seconds="600":
    cd tests && python -m support.soak {{ seconds }}

# Each route's largest inputs beside a live stream: its longest gap, and the server's growth.
heavy *words:
    cd tests && python -m support.heavy {{ words }}

# Arguments go to the benchmark.
[doc("For a new kind of machine, such as a Mac: parity, the matrix and speed, in a report to paste")]
[no-exit-message]
verify *arguments:
    cd tests && exec python -m support.verify {{ model }} {{ arguments }}

# Runs the tests of the CUDA kernels under one of compute-sanitizer's tools.
sanitize tool *arguments="tests/runtime/backends":
    #!/usr/bin/env bash
    set -euo pipefail
    tool=(compute-sanitizer --tool {{ tool }} --report-api-errors no)
    if [ {{ tool }} != racecheck ]; then
        exec "${tool[@]}" --kernel-name kns=stepfuse_ --error-exitcode 1 python -m pytest {{ arguments }}
    fi
    # Under racecheck, a filter of kernels makes cuBLAS's crash. So it checks all, and only ours count.
    report=$(mktemp)
    trap 'rm "$report"' EXIT
    "${tool[@]}" --print-limit 0 python -m pytest {{ arguments }} 2>&1 | tee "$report"
    ! grep --quiet "========= .*stepfuse_" "$report"

# Runs every pair of features, and rewrites the table in docs/composition.md.
matrix:
    STEPFUSE_REWRITE_DOCS=1 pytest tests/test_matrix.py

# Tests the real chat templates under STEPFUSE_TEST_DATA, and rewrites the table in docs/templates.md.
templates:
    STEPFUSE_REWRITE_DOCS=1 pytest tests/actors/chat/test_templates.py

# Stores what sentence-transformers makes of the tests' embedders and rerankers, and other libraries
# of their draft heads. It fetches PyTorch.
references:
    cd tests && uv run --with sentence-transformers python -m support.pooling_references
    cd tests && uv run --with torch --with dflash python -m support.head_references

# Checks a tiny model of each of mlx-lm's architectures, alone and on two ranks, and rewrites the docs' tables.
architectures *names:
    cd tests && python -m support.architectures {{ names }}

# Installs the wheel, and then the git URL, outside the checkout, and generates text with each on our kernels.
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
        env/bin/stepfuse generate {{ model }} "What is the capital of France?" --temperature 0 2>&1 | tee said
        grep --quiet Paris said
        if grep --quiet "times slower" said; then
            echo "the installed package can't build its kernels" >&2
            exit 1
        fi
    done
