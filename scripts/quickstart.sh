#!/usr/bin/env bash
# Installs rlmech and trains the quickstart recipe: scripts/quickstart.sh [KEY=VALUE ...]
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/rlmech train quickstart "$@"
