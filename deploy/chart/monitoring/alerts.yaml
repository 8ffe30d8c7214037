# A Prometheus rule file. The chart narrows each job matcher to its own release.
groups:
  - name: doraserve
    rules:
      - alert: DoraserveNotServing
        expr: absent(doraserve_info{job=~".*doraserve.*"})
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No replica has a model loaded. Read the pods' events and logs.
      - alert: DoraserveReplicaDown
        expr: up{job=~".*doraserve.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: DoraserveServerErrors
        expr: >-
          sum by (namespace, job) (rate(doraserve_http_requests_total{job=~".*doraserve.*",status=~"5.."}[5m]))
          / sum by (namespace, job) (rate(doraserve_http_requests_total{job=~".*doraserve.*"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls get a 5xx. The log's error field has the cause."
      - alert: DoraserveAdapterFailing
        expr: >-
          sum by (namespace, job, adapter) (rate(doraserve_requests_total{job=~".*doraserve.*",outcome="error"}[5m]))
          / sum by (namespace, job, adapter) (rate(doraserve_requests_total{job=~".*doraserve.*"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of accepted requests for {{ $labels.adapter }} end in an error."
      - alert: DoraserveOverloaded
        expr: >-
          sum by (namespace, job) (rate(doraserve_http_requests_total{job=~".*doraserve.*",status="429"}[5m]))
          / sum by (namespace, job) (rate(doraserve_http_requests_total{job=~".*doraserve.*"}[5m]))
          > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls find the queue full. Add replicas."
      - alert: DoraserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(doraserve_time_to_first_token_seconds_bucket{job=~".*doraserve.*"}[5m])))
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for its first token. Add replicas.
      - alert: DoraserveKvCacheShort
        expr: rate(doraserve_preemptions_total{job=~".*doraserve.*"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sets requests back for want of KV pages. Raise --kv-cache-memory, or lower --max-running."
      - alert: DoraserveAdapterChurn
        expr: rate(doraserve_adapter_evictions_total{job=~".*doraserve.*",tier="device"}[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} evicts an adapter every second. Raise --adapter-memory, or route by adapter."
      - alert: DoraserveKernelFallback
        expr: doraserve_kernel_fallback{job=~".*doraserve.*"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves on slower kernels, since a fast path failed its check. Its start-up log says why."
