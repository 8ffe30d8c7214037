{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "doraserve.name" . }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}
  triggers:
    {{- range $state, $target := dict "waiting" $scaling.waitingPerReplica "running" $scaling.runningPerReplica }}
    - name: {{ $state }}
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.prometheusUrl }}
        query: {{ printf "sum(avg_over_time(vllm:num_requests_%s{%s}[1m]))" $state (include "doraserve.series" $) | quote }}
        threshold: {{ quote $target }}
        # No data is a fault of the scrape, and no reason to scale down.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
