#!/usr/bin/env bash
# Runs every schedule and tiling under compute-sanitizer's four tools, side by side. Needs a GPU and the CUDA toolkit.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "from tests import backends; assert backends.HAS_GPU, 'no GPU'; backends.load_kernels()"

# Without PyTorch's pool, each tensor is an allocation of its own, whose bounds and contents the tools know.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# The tools cannot follow cuDNN's kernels, so the convolutions that ours are compared with run on the CPU.
export FUSEDBN_TEST_PEERS=cpu
tests=(tests/kernels/test_schedules.py tests/conv/test_{kernels,steps}.py tests/fusions tests/mobile/test_{depthwise,stored1x1,cat}.py)
tests+=(tests/conv/test_stems.py::test_the_kernels_of_a_7x7)
tests+=(tests/sequence/test_depthwise1d.py tests/sequence/test_planar1x1.py::test_sums_stay_in_float32)
for file in conv/test_steps fusions/test_kernels mobile/test_{depthwise,stored1x1,cat} sequence/test_depthwise1d; do
  for large in test_at_a_networks_sizes test_more_than; do tests+=(--deselect "tests/$file.py::$large"); done
done
logs=$(mktemp -d)
declare -A jobs
for tool in memcheck racecheck synccheck initcheck; do
  # initcheck must see PyTorch's kernels write the inputs. The others need only look at ours.
  filter=(--kernel-name kns=fusedbn)
  [ "$tool" = initcheck ] && filter=()
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no "${filter[@]}" \
    python -m pytest -q -p no:cacheprovider "${tests[@]}" "$@" >"$logs/$tool" 2>&1 &
  jobs[$tool]=$!
done
status=0
for tool in "${!jobs[@]}"; do
  wait "${jobs[$tool]}" || { status=1; head -n 40 "$logs/$tool"; }
  echo "$tool: $(tail -n 2 "$logs/$tool" | xargs)"
done
exit $status
