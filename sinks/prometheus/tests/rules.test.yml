# Unit tests of the rules, for `promtool test rules`.
rule_files:
  - ../../../dashboards/rules.yml
evaluation_interval: 30s

tests:
  - name: a request that stays open is a stall, and a busy rank is not
    interval: 30s
    input_series:
      - series: fabtrace_oldest_request_age_seconds{host="a", pid="1", direction="recv"}
        values: 0+30x10
      - series: fabtrace_oldest_request_age_seconds{host="b", pid="2", direction="recv"}
        values: 0 20 70 0 5 70 0 0 0 0 0
    alert_rule_test:
      - {eval_time: 2m, alertname: FabtraceStall}
      - eval_time: 3m
        alertname: FabtraceStall
        exp_alerts:
          - exp_labels: {host: a, pid: 1, severity: warning}
            exp_annotations:
              summary: a pid 1 has had a request open for 3m 0s
              description: It may only be waiting for another rank. `fabtrace diagnose` names the cause.

  - name: an error outlives its process, and an abort is none
    interval: 30s
    input_series:
      - series: fabtrace_errors_total{host="a", pid="1", fault="peer_died"}
        values: 0 0 0 1 stale
      - series: fabtrace_errors_total{host="a", pid="1", fault="aborted"}
        values: 0 0 0 4 stale
    alert_rule_test:
      - {eval_time: 1m, alertname: FabtraceErrors}
      - eval_time: 8m
        alertname: FabtraceErrors
        exp_alerts:
          - exp_labels: {host: a, pid: 1, fault: peer_died, severity: critical}
            exp_annotations:
              summary: "A connection of a pid 1 failed: peer_died"
              description: "`fabtrace diagnose` says what failed first."
      - {eval_time: 15m, alertname: FabtraceErrors}

  - name: a rail is slow only against its siblings, and only if it is used
    interval: 30s
    input_series:
      # Device 0: equal shares, which take rail 1 four times as long.
      - {series: 'fabtrace_rail_bytes_total{host="a", device="0", rail="0", direction="send", path="write"}', values: 0+3000x20}
      - {series: 'fabtrace_rail_bytes_total{host="a", device="0", rail="1", direction="send", path="write"}', values: 0+3000x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="0", rail="0"}', values: 0+3x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="0", rail="1"}', values: 0+12x20}
      # Device 1: slower still, but it has no sibling.
      - {series: 'fabtrace_rail_bytes_total{host="a", device="1", rail="0", direction="send", path="write"}', values: 0+30x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="1", rail="0"}', values: 0+30x20}
      # Device 2: uneven, but nearly idle.
      - {series: 'fabtrace_rail_bytes_total{host="a", device="2", rail="0", direction="send", path="write"}', values: 0+30x20}
      - {series: 'fabtrace_rail_bytes_total{host="a", device="2", rail="1", direction="send", path="write"}', values: 0+30x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="2", rail="0"}', values: 0+0.01x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="2", rail="1"}', values: 0+0.1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: FabtraceSlowRail}
      - eval_time: 8m
        alertname: FabtraceSlowRail
        exp_alerts:
          - exp_labels: {host: a, device: 0, rail: 1, severity: warning}
            exp_annotations:
              summary: a device 0 rail 1 sends at 25% of its fastest sibling's speed
              description: "`fabtrace_provider_info` names its NIC. The fault may also be at the receiving end."

  - name: a rail with a small share is slow, in one alert, unless it is lost
    interval: 30s
    input_series:
      - {series: 'fabtrace_rail_share_ratio{host="a", device="0", rail="0"}', values: 1.8+0x20}
      - {series: 'fabtrace_rail_share_ratio{host="a", device="0", rail="1"}', values: 0.18+0x20}
      - {series: 'fabtrace_rail_bytes_total{host="a", device="0", rail="0", direction="send", path="write"}', values: 0+3000x20}
      - {series: 'fabtrace_rail_bytes_total{host="a", device="0", rail="1", direction="send", path="write"}', values: 0+600x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="0", rail="0"}', values: 0+3x20}
      - {series: 'fabtrace_rail_busy_seconds_total{host="a", device="0", rail="1"}', values: 0+3x20}
      # Device 1: mildly uneven.
      - {series: 'fabtrace_rail_share_ratio{host="a", device="1", rail="0"}', values: 1.2+0x20}
      - {series: 'fabtrace_rail_share_ratio{host="a", device="1", rail="1"}', values: 0.8+0x20}
      # Device 2: it was slow before it was lost.
      - {series: 'fabtrace_rail_share_ratio{host="a", device="2", rail="0"}', values: 1.8+0x20}
      - {series: 'fabtrace_rail_share_ratio{host="a", device="2", rail="1"}', values: 0.18+0x20}
      - {series: 'fabtrace_rail_lost_links{host="a", device="2", rail="1"}', values: 1+0x20}
    alert_rule_test:
      - eval_time: 8m
        alertname: FabtraceSlowRail
        exp_alerts:
          - exp_labels: {host: a, device: 0, rail: 1, severity: warning}
            exp_annotations:
              summary: a device 0 rail 1 sends at 10% of its fastest sibling's speed
              description: "`fabtrace_provider_info` names its NIC. The fault may also be at the receiving end."

  - name: a rail that stays out or flaps gives one alert for its host, and one hitch gives none
    interval: 30s
    input_series:
      - {series: 'fabtrace_rail_lost_links{host="dead", pid="1", device="0", rail="1"}', values: 0 2+0x19}
      - {series: 'fabtrace_rail_lost_links{host="dead", pid="2", device="0", rail="1"}', values: 0 1+0x19}
      - {series: 'fabtrace_rail_losses_total{host="flaps", pid="3", device="0", rail="1"}', values: 0 1 1 2 2 3+0x15}
      - {series: 'fabtrace_rail_lost_links{host="hitch", pid="4", device="0", rail="1"}', values: 0 5 0+0x18}
      - {series: 'fabtrace_rail_losses_total{host="hitch", pid="4", device="0", rail="1"}', values: 0 5 8+0x18}
      - {series: 'fabtrace_rail_lost_links{host="killed", pid="5", device="0", rail="1"}', values: 1+0x20}
      - {series: 'fabtrace_update_timestamp_seconds{host="killed", pid="5"}', values: 0+0x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: FabtraceLostRail
        exp_alerts:
          - exp_labels: {host: dead, device: 0, rail: 1, severity: warning}
            exp_annotations:
              summary: dead device 0 rail 1 is out of use, or keeps failing
              description: The job routes around it. The fault may be at the far end, and `fabtrace diagnose` says which.
          - exp_labels: {host: flaps, device: 0, rail: 1, severity: warning}
            exp_annotations:
              summary: flaps device 0 rail 1 is out of use, or keeps failing
              description: The job routes around it. The fault may be at the far end, and `fabtrace diagnose` says which.

  - name: with a watch, a dead NIC gives one warning, which names it and not its peers
    interval: 30s
    input_series:
      - {series: 'fabtrace_rail_lost_links{host="a", pid="1", device="0", rail="1"}', values: 1+0x10}
      - {series: 'fabtrace_rail_lost_links{host="b", pid="2", device="0", rail="1"}', values: 2+0x10}
      - {series: 'fabtrace_watch_agents{state="answering"}', values: 2+0x10}
      - {series: 'fabtrace_watch_agents{state="lost"}', values: 0+0x10}
      - {series: fabtrace_watch_timestamp_seconds, values: 0+30x10}
      - {series: 'fabtrace_finding{job_id="7", kind="lost_rail", host="b", rank="9", nic="eth1"}', values: 1+0x10}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 4m, exp_samples: [{value: 1}]}
    alert_rule_test:
      - eval_time: 4m
        alertname: FabtraceLostRail
        exp_alerts:
          - exp_labels: {job_id: 7, kind: lost_rail, host: b, rank: 9, nic: eth1, severity: warning}
            exp_annotations:
              summary: lost_rail in job 7, rank 9, NIC eth1, on b
              description: The log of `fabtrace watch` names the folder with its evidence and its page.

  - name: drops are reported while they last
    interval: 30s
    input_series:
      - {series: 'fabtrace_dropped_events_total{host="a", pid="1", sink="perfetto"}', values: 0 0 500+0x20}
      - {series: 'fabtrace_dropped_events_total{host="a", pid="1", sink="recorder"}', values: 0+0x22}
    alert_rule_test:
      - eval_time: 2m
        alertname: FabtraceDroppedEvents
        exp_alerts:
          - exp_labels: {host: a, pid: 1, sink: perfetto, severity: info}
            exp_annotations:
              summary: The perfetto sink of a pid 1 drops events
              description: Its output has gaps. Traffic and these metrics are not affected.
      - {eval_time: 10m, alertname: FabtraceDroppedEvents}

  - name: the recorded rates
    interval: 30s
    input_series:
      - {series: 'fabtrace_bytes_total{direction="send"}', values: 0+3840x10}
      - {series: 'fabtrace_peer_wait_seconds_sum{pid="1"}', values: 0+15x10}
      - {series: 'fabtrace_request_duration_seconds_sum{pid="1", direction="send"}', values: 0+60x10}
      - {series: 'fabtrace_request_duration_seconds_bucket{direction="send", le="1"}', values: 0+30x10}
      - {series: 'fabtrace_request_duration_seconds_bucket{direction="send", le="+Inf"}', values: 0+30x10}
      - {series: 'fabtrace_collective_bus_bytes_total{function="AllReduce"}', values: 0+960x10}
      - {series: 'fabtrace_collective_duration_seconds_sum{function="AllReduce"}', values: 0+15x10}
    promql_expr_test:
      - expr: sum(process:fabtrace_bytes:rate2m)
        eval_time: 4m
        exp_samples: [{value: 128}]
      - expr: sum(process:fabtrace_peer_wait:ratio_rate2m)
        eval_time: 4m
        exp_samples: [{value: 0.25}]
      - expr: sum(process:fabtrace_request_duration_seconds:p99_2m)
        eval_time: 4m
        exp_samples: [{value: 0.99}]
      - expr: sum(process:fabtrace_collective_bus_bytes_per_second:mean2m)
        eval_time: 4m
        exp_samples: [{value: 64}]

  - name: the textfile of a killed process stops alerting
    interval: 30s
    input_series:
      - {series: 'fabtrace_oldest_request_age_seconds{host="a", pid="1", direction="recv"}', values: 100+0x20}
      - {series: 'fabtrace_update_timestamp_seconds{host="a", pid="1"}', values: 0+30x4 120+0x16}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 3m, exp_samples: [{value: 1}]}
      - {expr: ALERTS, eval_time: 5m}

  - name: with two watches, a hang gives one alert, which names the culprit and not its victims
    interval: 30s
    input_series:
      - {series: 'fabtrace_oldest_request_age_seconds{host="a", pid="1", direction="recv"}', values: 0+30x10}
      - {series: 'fabtrace_errors_total{host="a", pid="1", fault="peer_died"}', values: 0 0 0 1+0x7}
      - {series: 'fabtrace_watch_agents{instance="1", state="answering"}', values: 2+0x10}
      - {series: 'fabtrace_watch_agents{instance="1", state="lost"}', values: 1+0x10}
      - {series: 'fabtrace_watch_timestamp_seconds{instance="1"}', values: 0+30x10}
      - {series: 'fabtrace_finding{instance="1", job_id="7", kind="froze", host="b", rank="9", node="n", pod="p"}', values: 1+0x10}
      - {series: 'fabtrace_finding{instance="2", job_id="7", kind="froze", host="b", rank="9", node="n", pod="p"}', values: 1+0x10}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 4m, exp_samples: [{value: 1}]}
    alert_rule_test:
      - eval_time: 4m
        alertname: FabtraceStall
        exp_alerts:
          - exp_labels: {job_id: 7, kind: froze, host: b, rank: 9, node: n, pod: p, severity: critical}
            exp_annotations:
              summary: froze in job 7, rank 9, pod p, on n
              description: The log of `fabtrace watch` names the folder with its evidence and its page.

  - name: a watch that hears few agents says so
    interval: 30s
    input_series:
      - {series: 'fabtrace_watch_agents{state="answering"}', values: 2+0x30}
      - {series: 'fabtrace_watch_agents{state="lost"}', values: 0+0x4 9+0x26}
      - {series: fabtrace_watch_timestamp_seconds, values: 0+30x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1m}
      - {expr: 'count(ALERTS{alertname="FabtraceWatchBlind", alertstate="firing"})', eval_time: 12m, exp_samples: [{value: 1}]}

  - name: a watch that is stuck says so
    interval: 30s
    input_series:
      - {series: 'fabtrace_watch_agents{state="answering"}', values: 2+0x30}
      - {series: 'fabtrace_watch_agents{state="lost"}', values: 0+0x30}
      - {series: fabtrace_watch_timestamp_seconds, values: 0+30x4 120+0x26}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1m}
      - {expr: 'count(ALERTS{alertname="FabtraceWatchBlind", alertstate="firing"})', eval_time: 12m, exp_samples: [{value: 1}]}

  - name: a watch that has gone says so
    interval: 30s
    input_series:
      - {series: 'fabtrace_watch_agents{state="answering"}', values: 2+0x30}
      - {series: 'fabtrace_watch_agents{state="lost"}', values: 0+0x30}
      - {series: fabtrace_watch_timestamp_seconds, values: 0+30x4 stale}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1m}
      - {expr: 'count(ALERTS{alertname="FabtraceWatchBlind", alertstate="firing"})', eval_time: 12m, exp_samples: [{value: 1}]}
