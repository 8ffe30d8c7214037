{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "doraserve.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.interval }}
      metricRelabelings:
        # Its labels list adapters, so each change would be a new series. Gateways read the pods.
        - action: drop
          sourceLabels: [__name__]
          regex: vllm:lora_requests_info
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job=~".*doraserve.*"` (include "doraserve.series" .) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  doraserve.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
