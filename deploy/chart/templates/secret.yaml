{{- if not .Values.adminToken.secret }}
{{- $key := .Values.adminToken.key }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "doraserve.adminSecret" .) | dig "data" $key "" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "doraserve.adminSecret" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "doraserve.labels" . | nindent 4 }}
data:
  {{ quote $key }}: {{ $kept | default (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
