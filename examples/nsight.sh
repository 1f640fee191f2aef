#!/bin/bash
# Profiles a job with Nsight Systems, once in each view. With no job it profiles the demo.
#
#   examples/nsight.sh
#   examples/nsight.sh fabtrace run -- torchrun --nproc-per-node 8 train.py
set -euo pipefail

if [ $# -eq 0 ]; then
    set -- fabtrace demo
fi

for view in PER_COMM PER_DEV; do
    # The nvtx sink is on by default, and starts whenever a profiler is attached.
    FABTRACE_NVTX_TRACE_DIMENSION=$view nsys profile --trace=cuda,nvtx --sample=none \
        --cpuctxsw=none --force-overwrite=true --output="fabtrace-$view" "$@"
done
echo "Open fabtrace-PER_COMM.nsys-rep or fabtrace-PER_DEV.nsys-rep in Nsight Systems."
