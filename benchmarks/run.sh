#!/usr/bin/env bash
# Times what docs/benchmarks.md states, on a Hopper GPU: the parts that are named, or all of them in this order.
# The parts from models to limit write results/, and report.py rewrites their tables. The others print theirs.
# NVFUSER_PROBLEMS is the absolute path of matmul_problems.csv from NVIDIA/Fuser.
set -uo pipefail
cd "$(dirname "$0")"
PARTS=(regressions models layers nvfuser rows peers limit norms shared new_m narrow ablations blocks mma_sync timeline)

run() { timeout 900 python -u "$@"; }
record() { run "${@:2}" > "results/$1.new" && mv "results/$1.new" "results/$1.json"; }
bench() { record "$1" -m matweld bench workloads.csv --json "${@:2}"; }

regressions() { run regressions.py; }
models() {  # in two halves, since all the models at once do not fit 80 GB
  run models.py --models llama-1b,qwen3-0.6b,bert --json results/models.json
  local first=$?
  run models.py --models llama-8b,qwen3-30b,gpt2 --json results/models.json && return $first
}
layers() { run layers.py --json results/layers.json; }
nvfuser() { run nvfuser.py "$NVFUSER_PROBLEMS" results/nvfuser.json; }
rows() { bench rows && bench back_to_back --back-to-back --only fp8,fused; }
peers() { record peers peers.py; }
limit() { bench power_limit --seconds 3 --only square-8192,square-10240,deep-14336,llama-qkv,llama-dgrad,llama-wgrad,llama-8b; }
norms() { run norms.py; }
shared() { run shared_card.py; }
new_m() { run compile_time.py --new-m; }
narrow() { run narrow.py; }
ablations() { run ablations.py; }
blocks() { run blocks.py; }
mma_sync() { run mma_sync.py; }
timeline() { run timeline.py; }

for part in "$@"; do
  [[ " ${PARTS[*]} " == *" $part "* ]] || { echo "$part is no part. The parts are: ${PARTS[*]}" >&2; exit 2; }
done
(($#)) || set -- "${PARTS[@]}"
failed=()
for part in "$@"; do
  echo "== $part, after $SECONDS s"
  ("$part") || failed+=("$part")
done
rm -f results/*.new
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" >&2; exit 1; }
