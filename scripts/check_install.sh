#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, without extras, and trains the
# quickstart recipe from each: scripts/check_install.sh [KEY=VALUE ...]
set -euo pipefail
repository="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
git clone --quiet "$repository" clone
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone
mv clone/constraints.txt .
shipped="$(cd clone && git ls-files configs | sed 's|^|rlmech/|' && git ls-files rlmech)"
rm -rf clone

for source in dist/*.whl "git+file://$repository"; do
  venv/bin/pip install --quiet --no-compile --constraint constraints.txt "$source"
  for file in $shipped; do
    [ -f "$(echo venv/lib/*/site-packages)/$file" ] || { echo "$source lacks $file" >&2; exit 1; }
  done
  venv/bin/rlmech train quickstart "$@"
  [ -s runs/quickstart/report.html ]
  if message="$(venv/bin/rlmech train quickstart 'trainer.deepspeed={zero_optimization: {stage: 2}}' 2>&1)"; then exit 1; fi
  echo "$message" | grep -F "[deepspeed]"
  venv/bin/pip uninstall --quiet --yes rlmech
  rm -r runs
  echo "OK: $source"
done
