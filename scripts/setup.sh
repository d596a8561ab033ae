#!/usr/bin/env bash
# Makes .venv and installs rlmech into it, at the tested versions: scripts/setup.sh [EXTRAS]
set -euo pipefail
cd "$(dirname "$0")/.."

extras="${1:-}"
stamp=".venv/.installed-$extras"
expected="$(cat pyproject.toml constraints.txt | cksum) $PWD"
[ "$(cat "$stamp" 2>/dev/null)" != "$expected" ] || exit 0

version="$(cat .python-version)"
is_supported() { "$1" -c "import sys; sys.exit(sys.version_info < (${version/./, }))" 2>/dev/null; }

if [ ! -x .venv/bin/pip ]; then
  for python in ${PYTHON:-python$version python3} ""; do
    if [ -z "$python" ]; then
      echo "rlmech needs Python $version or later. Install it, or name it: PYTHON=/path/to/python $0" >&2
      exit 1
    fi
    if is_supported "$python"; then break; fi
  done
  "$python" -m venv .venv
elif ! is_supported .venv/bin/python; then
  echo "rlmech needs Python $version or later, and .venv has an older one. Delete .venv, and run this again." >&2
  exit 1
fi

echo "Installing into .venv ..." >&2
constraints=constraints.txt
if [[ "$extras" == *vllm* ]]; then
  constraints=.venv/constraints-vllm.txt
  grep --invert-match '# not with vllm$' constraints.txt > "$constraints"
fi
.venv/bin/pip install --quiet --constraint "$constraints" --editable ".${extras:+[$extras]}"
echo "$expected" > "$stamp"
