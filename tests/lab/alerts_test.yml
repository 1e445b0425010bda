# For `promtool test rules`.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'ongpu_guard_alarm{instance="good", cause="none"}', values: "0+0x40"}
      - {series: 'ongpu_guard_alarm{instance="bad", cause="uvm-broken"}', values: "1x40"}
      - {series: 'ongpu_guard_alarm{instance="blind", cause="evidence-unreadable"}', values: "1x40"}
      - {series: 'ongpu_guard_last_check_timestamp_seconds{instance="good"}', values: "0+60x40"}
      - {series: 'ongpu_guard_last_check_timestamp_seconds{instance="bad"}', values: "0+0x40"}
      - {series: 'ongpu_guard_healthy{instance="good"}', values: "1x40"}
      - {series: 'ongpu_guard_healthy{instance="gone"}', values: "1x5"}
      - {series: 'ongpu_guard_repair_attempts{instance="good"}', values: "2x40"}
      - {series: 'ongpu_guard_repair_attempts{instance="bad"}', values: "3x40"}
    alert_rule_test:
      - alertname: OllamaNotOnGpu
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: bad, cause: uvm-broken, severity: critical}
            exp_annotations: {summary: "Ollama on bad: uvm-broken. Run ongpu doctor."}
      - alertname: OllamaPlacementUnknown
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: blind, cause: evidence-unreadable, severity: warning}
            exp_annotations: {summary: "The guard on blind cannot confirm the GPU: evidence-unreadable."}
      - {alertname: OngpuGuardStopped, eval_time: 5m, exp_alerts: []}
      - alertname: OngpuGuardStopped
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: The guard on bad has stopped checking.}
      - alertname: OngpuGuardMetricsGone
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: gone, severity: warning}
            exp_annotations: {summary: "gone no longer serves the guard's metrics."}
      - alertname: OngpuGuardOutOfRepairs
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: The guard on bad has used up its repairs.}
