#!/bin/bash
# Records a job's events in an LTTng session, and counts them. With no job it records the demo.
#
#   examples/lttng.sh
#   examples/lttng.sh fabtrace run -- torchrun --nproc-per-node 8 train.py
set -euo pipefail

if [ $# -eq 0 ]; then
    set -- fabtrace demo
fi
session=fabtrace-$$
trace=$PWD/lttng-$session

lttng --quiet create "$session" --output="$trace"
trap 'lttng --quiet destroy "$session"' EXIT
# The default buffers are too small for a burst of messages.
lttng --quiet enable-channel -u -s "$session" --subbuf-size=4M --num-subbuf=8 events
lttng --quiet add-context -u -s "$session" -t vpid -t vtid
lttng --quiet enable-event -u -s "$session" -c events 'fabtrace:*'
lttng --quiet start "$session"

FABTRACE_SINKS=${FABTRACE_SINKS:-recorder},lttng "$@"

lttng --quiet stop "$session"
babeltrace2 "$trace" | grep -o ' fabtrace:[a-z_]*' | sort | uniq -c | sort -rn
echo "Read it with: babeltrace2 $trace"
