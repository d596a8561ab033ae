#!/usr/bin/env bash
# Installs rlmech, then runs the linters, the type checker and the tests: scripts/test.sh [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
if command -v hadolint >/dev/null; then hadolint docker/Dockerfile; else echo "Skipped: hadolint is not installed."; fi
lint-imports --no-logo
mypy
# The models are too small to gain from threads, so each core gets a process.
OMP_NUM_THREADS=1 pytest -q --numprocesses=logical --maxprocesses=4 --dist=loadfile "$@"
