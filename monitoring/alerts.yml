# Prometheus rules for the guard's metrics, which node_exporter's textfile collector serves. See docs/guard.md.
groups:
  - name: ongpu
    rules:
      - alert: OllamaNotOnGpu
        expr: ongpu_guard_alarm{cause!~"evidence-unreadable|no-second-witness"} == 1
        labels:
          severity: critical
        annotations:
          summary: "Ollama on {{ $labels.instance }}: {{ $labels.cause }}. Run ongpu doctor."
      - alert: OllamaPlacementUnknown
        expr: ongpu_guard_alarm{cause=~"evidence-unreadable|no-second-witness"} == 1
        labels:
          severity: warning
        annotations:
          summary: "The guard on {{ $labels.instance }} cannot confirm the GPU: {{ $labels.cause }}."
      - alert: OngpuGuardStopped
        expr: time() - ongpu_guard_last_check_timestamp_seconds > 300
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The guard on {{ $labels.instance }} has stopped checking."
      - alert: OngpuGuardMetricsGone
        expr: last_over_time(ongpu_guard_healthy[1d]) unless ongpu_guard_healthy
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} no longer serves the guard's metrics."
      - alert: OngpuGuardOutOfRepairs
        expr: ongpu_guard_repair_attempts >= 3
        labels:
          severity: warning
        annotations:
          summary: "The guard on {{ $labels.instance }} has used up its repairs."
