#!/usr/bin/env bash
# Runs a demo under a Prometheus on http://127.0.0.1:9090, and prints some of what it learned.
# Point Grafana at that address and import dashboards/*.json to watch it.
#
#     examples/prometheus.sh [SECONDS]
#
# Needs fabtrace, prometheus and promtool on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

address=127.0.0.1:9090
promtool check config dashboards/prometheus.yml >/dev/null
data=$(mktemp -d)
prometheus --config.file dashboards/prometheus.yml --web.listen-address "$address" \
    --storage.tsdb.path "$data" --log.level warn &
server=$!
trap 'kill "$server" && wait "$server"; rm -rf "$data"' EXIT

FABTRACE_DIR=fabtrace FABTRACE_SINKS=recorder,prometheus \
    fabtrace demo --duration "${1:-60}s" --pause 50ms

show() { printf '\n%s\n' "$1" && promtool query instant "http://$address" "$2"; }
show "Bytes sent, by rank:" \
    'sum by (rank) (max_over_time(fabtrace_bytes_total{direction="send"}[1h]))'
show "Bus bandwidth in bytes per second, by size:" \
    'avg by (function, size) (avg_over_time(fabtrace_collective_bus_bandwidth_bytes_per_second[1h]))'
