# Prometheus' alert rules for `weft exporter`. docs/reference/monitoring.md says how to load them.
groups:
  - name: weft-jobs
    rules:
      - alert: WeftJobStalled
        expr: max without (awaits) (weft_host_stall_age_seconds) > 300
        labels:
          severity: critical
        annotations:
          summary: "A job on {{ $labels.instance }} has waited {{ $value | humanizeDuration }} for another rank"
          description: "Run `weft status --all-hosts` on the hosts of that job, which names the rank that all wait for."

      - alert: WeftJobFailed
        expr: increase(weft_host_errors_total[10m]) > 0 or sum without (of) (weft_host_failures{of!="gda"}) > 0
        labels:
          severity: critical
        annotations:
          summary: "A connection or a call has failed on {{ $labels.instance }}"
          description: "The job's log says why, and so does `weft status`, given the job's WEFT_STATUS_DIR if it has ended."

      - alert: WeftProcessUnresponsive
        expr: weft_host_processes{state=~"stopped|silent|busy"} > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A process on {{ $labels.instance }} is {{ $labels.state }}"
          description: "It is stopped by a signal or a debugger, or stuck in libfabric or a driver. `weft status` there names it."

      - alert: WeftGinSignalsStuck
        expr: weft_host_signal_wait_seconds > 10
        labels:
          severity: critical
        annotations:
          summary: "GIN's signals on {{ $labels.instance }} have waited {{ $value | humanizeDuration }} for the CUDA driver"
          description: "A blocking CUDA call probably waits for the kernel that needs them. GDRCopy avoids that."

      - alert: WeftGdaFailed
        expr: weft_host_failures{of="gda"} > 0
        labels:
          severity: critical
        annotations:
          summary: "GPU-driven GIN has failed on {{ $labels.instance }}"
          description: "`weft status` there names the process, the device and the cause."

      - alert: WeftRailDown
        expr: weft_nic_down_peers > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} is down to {{ $value }} peers"
          description: "The job goes on over its other rails. Suspect the NIC that is down to the most peers, and test it with `weft check`."

      - alert: WeftRailSlow
        expr: weft_nic_slow_peers > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} is slow to {{ $value }} peers"
          description: "Suspect the NIC that is slow to the most peers, and test it with `weft check`."

  - name: weft-efa
    rules:
      - alert: EfaNicDown
        expr: weft_efa_up == 0 or weft_efa_missing_nics > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.nic `An EFA NIC` }} on {{ $labels.instance }} is gone or not active"
          description: "Read the kernel's log there, and keep jobs off that host. If it is meant to have fewer NICs than its instance type can, give the exporter --nics."

      - alert: EfaNicDropping
        expr: rate(weft_efa_rx_drops_total[1m]) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} drops {{ $value | humanize }} packets a second"
          description: "Test that host with `weft check`."

      - alert: EfaNicRetransmitting
        expr: rate(weft_efa_retrans_bytes_total[1m]) / (rate(weft_efa_tx_bytes_total[1m]) > 1e6) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} sends {{ $value | humanizePercentage }} of its bytes again"
          description: "Its paths lose packets. If many hosts do so, suspect the network; if one, test it with `weft check`."

      - alert: EfaRemoteUnresponsive
        expr: increase(weft_efa_unresponsive_remote_events_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A remote NIC has not answered {{ $labels.nic }} on {{ $labels.instance }}"
          description: "Another host or NIC has failed, or a security group blocks the traffic."

  - name: weft-exporter
    rules:
      - alert: WeftExporterDown
        expr: up == 0 and on (job, instance) last_over_time(weft_exporter_info[6h])
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The exporter on {{ $labels.instance }} does not answer"
          description: "No other alert can fire for that host."

      - alert: WeftExporterStale
        expr: timestamp(weft_exporter_sample_timestamp_seconds) - weft_exporter_sample_timestamp_seconds > 120
        labels:
          severity: warning
        annotations:
          summary: "The figures of {{ $labels.instance }} are {{ $value | humanizeDuration }} old"
          description: "The exporter is stuck in a read, most likely of the counters of a NIC that hangs."

      - alert: WeftProcessUnreadable
        expr: weft_host_processes{state="unreadable"} > 0
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot read {{ $value }} processes that run Weft"
          description: "They are left out of all other metrics. `weft status`, run as the same user, says why."
