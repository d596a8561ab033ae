#!/usr/bin/env bash
# On one GPU: the tests, the checks against float64, and the benchmarks at Qwen2.5-1.5B's shape with random weights.
# No model is downloaded. It continues after a failure, and lists the failures at the end.
#
#   scripts/gpu.sh [tests] [checks] [benchmarks]
#
# MODEL, TOKENS, REPEATS and OUT replace the defaults below. The baselines need about 80 GB at 8,192 tokens.
# To try the script itself without a GPU: MODEL=random:tiny TOKENS=64 ALLOW_CPU=1 scripts/gpu.sh checks benchmarks
set -euo pipefail
cd "$(dirname "$0")/.."

parts="${*:-tests checks benchmarks}"
model="${MODEL:-random:qwen2.5-1.5b}"
lengths="${TOKENS:-1024 2048 4096 8192}"
out="${OUT:-runs/gpu.jsonl}"
python=.venv/bin/python
failed=""

for part in $parts; do
  case "$part" in
    tests | checks | benchmarks) ;;
    *) echo "Unknown part '$part'. Choose from tests, checks and benchmarks." >&2 && exit 2 ;;
  esac
done

[ -x .venv/bin/pytest ] || scripts/setup.sh dev  # one that is there may hold the torch that suits this GPU
export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0}"
CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES%%,*}"  # with several, stock TRL would spread a batch over them
if [ -z "${ALLOW_CPU:-}" ] && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "torch sees no GPU. Check the driver with nvidia-smi, and that .venv holds a CUDA build of torch." >&2
  exit 1
fi

run_and_record_failure() {
  "$python" "$@" || failed="$failed"$'\n'"  $python $*"
}

# The allocator's tuning is for a CPU, so the tuned baselines are left out.
run_benchmark() {
  run_and_record_failure scripts/benchmark "$@" --model "$model" --repeats "${REPEATS:-2}" --out "$out" --checks skip \
    --baselines trl plain generate batching eager products
}

for part in $parts; do
  case "$part" in
    tests) run_and_record_failure -m pytest -q -m gpu ;;
    checks)
      for dtype in float32 bfloat16; do
        run_and_record_failure scripts/benchmark --checks only --model "$model" --dtype "$dtype"
      done
      ;;
    benchmarks)
      for tokens in $lengths; do
        # Without activation checkpointing, a backward pass holds about 4,096 tokens of this model in 25 GB.
        rows=16
        while [ "$rows" -gt 1 ] && [ $((rows * tokens)) -gt 4096 ]; do rows=$((rows / 2)); done
        run_benchmark step sampling lens attention score monitor --tokens "$tokens" --micro-batch "$rows"
      done
      run_benchmark sampling-eval --tokens "${lengths%% *}"
      echo "The results were added to $out."
      ;;
  esac
done

if [ -n "$failed" ]; then
  echo "Failed:$failed" >&2
  exit 1
fi
