groups:
  # One alert for each finding of `fabtrace watch`. Two copies of it give the same alerts as one.
  - name: fabtrace-findings
    rules:
      - record: finding:fabtrace_finding:max
        expr: max by (job_id, kind, host, rank, nic, node, pod) (fabtrace_finding)

      - alert: FabtraceStall
        # Any kind that a later release adds is taken for a stall.
        expr: finding:fabtrace_finding:max{kind!~"died|failed|mismatch|lost_rail|slow_rail|straggler|not_polling"}
        labels:
          severity: critical
        annotations: &finding
          summary: >-
            {{ $labels.kind }}
            {{- with $labels.job_id }} in job {{ . }}{{ end }}
            {{- with $labels.rank }}, rank {{ . }}{{ end }}
            {{- with $labels.nic }}, NIC {{ . }}{{ end }}
            {{- with $labels.pod }}, pod {{ . }}{{ end }}
            {{- with or $labels.node $labels.host }}, on {{ . }}{{ end }}
          description: The log of `fabtrace watch` names the folder with its evidence and its page.

      - alert: FabtraceErrors
        expr: finding:fabtrace_finding:max{kind=~"died|failed|mismatch"}
        labels:
          severity: critical
        annotations: *finding

      - alert: FabtraceLostRail
        expr: finding:fabtrace_finding:max{kind=~"lost_rail"}
        labels:
          severity: warning
        annotations: *finding

      - alert: FabtraceSlowRail
        expr: finding:fabtrace_finding:max{kind=~"slow_rail"}
        labels:
          severity: warning
        annotations: *finding

      - alert: FabtraceStraggler
        expr: finding:fabtrace_finding:max{kind=~"straggler|not_polling"}
        labels:
          severity: warning
        annotations: *finding

      # Whether a watch is at work, and most of the agents that there are answer it.
      - record: watch:fabtrace_is_sighted:bool
        expr: |
          max(
            (sum without (state) (fabtrace_watch_agents{state="answering"})
              >= bool sum without (state) (fabtrace_watch_agents{state=~"lost|unusable"}))
            * (time() - fabtrace_watch_timestamp_seconds < bool 120)
          )

      - alert: FabtraceWatchBlind
        expr: |
          max(max_over_time(fabtrace_watch_timestamp_seconds[6h]))
            unless watch:fabtrace_is_sighted:bool == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "`fabtrace watch` has stopped, or most agents do not answer it"
          description: Its log says why.

  # What single processes show. Their alerts name those who suffer, so they rest while there is a watch.
  - name: fabtrace
    rules:
      - record: process:fabtrace_bytes:rate2m
        expr: rate(fabtrace_bytes_total[2m])

      - record: process:fabtrace_request_duration_seconds:p99_2m
        expr: histogram_quantile(0.99, rate(fabtrace_request_duration_seconds_bucket[2m]))

      # The share of its sends' time that a process spent waiting for receivers.
      - record: process:fabtrace_peer_wait:ratio_rate2m
        expr: |
          rate(fabtrace_peer_wait_seconds_sum[2m])
            / ignoring (direction)
          (rate(fabtrace_request_duration_seconds_sum{direction="send"}[2m]) > 0)

      - record: process:fabtrace_collective_bus_bytes_per_second:mean2m
        expr: |
          rate(fabtrace_collective_bus_bytes_total[2m])
            / (rate(fabtrace_collective_duration_seconds_sum[2m]) > 0)

      # A rail's speed while it is writing.
      - record: rail:fabtrace_write_bytes_per_second:mean2m
        expr: |
          rate(fabtrace_rail_bytes_total{direction="send", path="write"}[2m])
            / ignoring (direction, path)
          (rate(fabtrace_rail_busy_seconds_total[2m]) > 0)

      - alert: FabtraceStall
        # A killed process leaves its textfile behind.
        expr: |
          max without (direction) (fabtrace_oldest_request_age_seconds) > 60
            unless on (host, pid) time() - fabtrace_update_timestamp_seconds > 90
            unless on () watch:fabtrace_is_sighted:bool == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} pid {{ $labels.pid }} has had a request open for {{ $value | humanizeDuration }}"
          description: It may only be waiting for another rank. `fabtrace diagnose` names the cause.

      - alert: FabtraceErrors
        # A failed process soon exits, so its last scrape must keep the alert up.
        expr: |
          increase(fabtrace_errors_total{fault!="aborted"}[10m]) > 0
            unless on () watch:fabtrace_is_sighted:bool == 1
        labels:
          severity: critical
        annotations:
          summary: "A connection of {{ $labels.host }} pid {{ $labels.pid }} failed: {{ $labels.fault }}"
          description: "`fabtrace diagnose` says what failed first."

      - alert: FabtraceLostRail
        # One hitch may cost many links a rail, so this counts the scrapes that saw a new loss.
        expr: |
          count by (job_id, host, device, rail) (
            (min_over_time(fabtrace_rail_lost_links[1m]) > 0 or changes(fabtrace_rail_losses_total[10m]) >= 3)
              unless on (host, pid) time() - fabtrace_update_timestamp_seconds > 90
          )
          unless on () watch:fabtrace_is_sighted:bool == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} device {{ $labels.device }} rail {{ $labels.rail }} is out of use, or keeps failing"
          description: The job routes around it. The fault may be at the far end, and `fabtrace diagnose` says which.

      - alert: FabtraceSlowRail
        # A rail that is busy under 1% of the time holds nothing up. Unequal shares follow measured speeds.
        expr: |
          (
            (
              fabtrace_rail_share_ratio / ignoring (rail) group_left max without (rail) (fabtrace_rail_share_ratio) < 0.5
                and fabtrace_rail_share_ratio < 1
                unless on (host, pid) time() - fabtrace_update_timestamp_seconds > 90
            ) or (
              rail:fabtrace_write_bytes_per_second:mean2m
                / ignoring (rail) group_left
              max without (rail) (rail:fabtrace_write_bytes_per_second:mean2m)
                < 0.5
              and rate(fabtrace_rail_busy_seconds_total[2m]) > 0.01
            )
          )
          unless fabtrace_rail_lost_links > 0
          unless on () watch:fabtrace_is_sighted:bool == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} device {{ $labels.device }} rail {{ $labels.rail }} sends at {{ $value | humanizePercentage }} of its fastest sibling's speed"
          description: "`fabtrace_provider_info` names its NIC. The fault may also be at the receiving end."

      - alert: FabtraceDroppedEvents
        expr: increase(fabtrace_dropped_events_total[5m]) > 0
        labels:
          severity: info
        annotations:
          summary: "The {{ $labels.sink }} sink of {{ $labels.host }} pid {{ $labels.pid }} drops events"
          description: Its output has gaps. Traffic and these metrics are not affected.
