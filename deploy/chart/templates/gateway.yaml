{{- if .Values.gateway.enabled }}
{{- $name := include "doraserve.name" . }}
{{- $picker := .Values.gateway.endpointPicker }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "doraserve.selector" . | nindent 6 }}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: {{ quote $picker.service }}
    port:
      number: {{ $picker.port }}
    failureMode: {{ $picker.failureMode }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .Values.gateway.parentRefs | nindent 4 }}
  {{- with .Values.gateway.hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  # The admin routes, the probes and /metrics stay inside the cluster. 0s lifts the gateway's
  # time limit, which would cut a long stream.
  rules:
    - matches:
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/chat/completions}
      backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ $name }}
      timeouts: {request: 0s}
    # The picker routes by the body's `model`, which these do not have.
    - matches:
        - path: {type: Exact, value: /generate}
        - path: {type: PathPrefix, value: /v1/models}
      backendRefs:
        - name: {{ $name }}
          port: {{ .Values.service.port }}
      timeouts: {request: 0s}
{{- end }}
