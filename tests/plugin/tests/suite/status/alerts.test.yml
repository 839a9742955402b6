# For `promtool test rules`. Each instance has one fault, or something like one that must not fire.
rule_files:
  - ../../../../../packaging/monitoring/alerts.yml
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - {series: 'weft_host_stall_age_seconds{instance="stalled",awaits="ranks"}', values: 0+30x20}
      - {series: 'weft_host_stall_age_seconds{instance="checkpoint",awaits="data"}', values: 0+30x9 0+30x10}
      - {series: 'weft_host_errors_total{instance="died"}', values: 0x10 1x10}
      - {series: 'weft_host_failures{instance="broken",of="connection"}', values: 1x20}
      - {series: 'weft_host_errors_total{instance="old-error"}', values: 3x20}
      - {series: 'weft_host_processes{instance="stopped",state="stopped"}', values: 1x20}
      - {series: 'weft_host_processes{instance="debugged",state="stopped"}', values: 0x17 1x2}
      - {series: 'weft_host_processes{instance="debugged",state="running"}', values: 8x20}
      - {series: 'weft_host_signal_wait_seconds{instance="signals"}', values: 0x18 30 60}
      - {series: 'weft_host_failures{instance="gda",of="gda"}', values: 1x20}
      - {series: 'weft_nic_down_peers{instance="rail-down",nic="a"}', values: 2x20}
      - {series: 'weft_nic_slow_peers{instance="rail-slow",nic="a"}', values: 2x20}
      - {series: 'weft_nic_down_peers{instance="blip",nic="a"}', values: 0x19 1}
      - {series: 'weft_nic_slow_peers{instance="blip",nic="a"}', values: 0x14 1x5}
      - {series: 'weft_efa_rx_drops_total{instance="blip",nic="a"}', values: 0x15 900x4}
      - {series: 'weft_efa_up{instance="nic-down",nic="a"}', values: 0x20}
      - {series: 'weft_efa_up{instance="nic-down",nic="b"}', values: 1x20}
      - {series: 'weft_efa_missing_nics{instance="nic-down"}', values: 0x20}
      - {series: 'weft_efa_missing_nics{instance="nic-never-seen"}', values: 1x20}
      - {series: 'weft_efa_rx_drops_total{instance="drops",nic="a"}', values: 0+900x20}
      - {series: 'weft_efa_retrans_bytes_total{instance="lossy",nic="a"}', values: 0+20000000x20}
      - {series: 'weft_efa_tx_bytes_total{instance="lossy",nic="a"}', values: 0+1000000000x20}
      - {series: 'weft_efa_retrans_bytes_total{instance="nearly-idle",nic="a"}', values: 0+500x20}
      - {series: 'weft_efa_tx_bytes_total{instance="nearly-idle",nic="a"}', values: 0+1000x20}
      - {series: 'weft_efa_unresponsive_remote_events_total{instance="unanswered",nic="a"}', values: 4x10 5x10}
      - {series: 'up{instance="exporter-down"}', values: 1 1 0x18}
      - {series: 'weft_exporter_info{instance="exporter-down"}', values: 1 1 stale}
      - {series: 'up{instance="another-service"}', values: 0x20}
      - {series: 'weft_exporter_sample_timestamp_seconds{instance="stale"}', values: 0x20}
      - {series: 'weft_exporter_sample_timestamp_seconds{instance="fresh"}', values: 0+30x20}
      - {series: 'weft_host_processes{instance="unreadable",state="unreadable"}', values: 1x20}
    promql_expr_test:
      - expr: count by (instance, alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="stalled",alertname="WeftJobStalled"}', value: 1}
          - {labels: '{instance="died",alertname="WeftJobFailed"}', value: 1}
          - {labels: '{instance="broken",alertname="WeftJobFailed"}', value: 1}
          - {labels: '{instance="stopped",alertname="WeftProcessUnresponsive"}', value: 1}
          - {labels: '{instance="signals",alertname="WeftGinSignalsStuck"}', value: 1}
          - {labels: '{instance="gda",alertname="WeftGdaFailed"}', value: 1}
          - {labels: '{instance="rail-down",alertname="WeftRailDown"}', value: 1}
          - {labels: '{instance="rail-slow",alertname="WeftRailSlow"}', value: 1}
          - {labels: '{instance="nic-down",alertname="EfaNicDown"}', value: 1}
          - {labels: '{instance="nic-never-seen",alertname="EfaNicDown"}', value: 1}
          - {labels: '{instance="drops",alertname="EfaNicDropping"}', value: 1}
          - {labels: '{instance="lossy",alertname="EfaNicRetransmitting"}', value: 1}
          - {labels: '{instance="unanswered",alertname="EfaRemoteUnresponsive"}', value: 1}
          - {labels: '{instance="exporter-down",alertname="WeftExporterDown"}', value: 1}
          - {labels: '{instance="stale",alertname="WeftExporterStale"}', value: 1}
          - {labels: '{instance="unreadable",alertname="WeftProcessUnreadable"}', value: 1}
