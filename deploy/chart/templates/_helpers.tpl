{{- define "doraserve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-doraserve" .Release.Name) (contains "doraserve" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "doraserve.selector" -}}
app.kubernetes.io/name: doraserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "doraserve.labels" -}}
{{ include "doraserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Ends with the labels, so that a caller can add some. */}}
{{- define "doraserve.metadata" -}}
name: {{ include "doraserve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "doraserve.labels" . | nindent 2 }}
{{- end }}

{{/* This release's series, as the ServiceMonitor labels them. */}}
{{- define "doraserve.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "doraserve.name" . }}"
{{- end }}

{{- define "doraserve.adminSecret" -}}
{{ .Values.adminToken.secret | default (printf "%s-admin" (include "doraserve.name" .)) }}
{{- end }}

{{- define "doraserve.secretVariable" -}}
- name: {{ .variable }}
  valueFrom:
    secretKeyRef:
      name: {{ .secret | quote }}
      key: {{ .key | quote }}
{{- end }}

{{/* Flags and not variables, so that a misspelt setting stops the server. */}}
{{- define "doraserve.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- $_ := set $settings "device" ($settings.device | default (ternary "cuda" "cpu" .Values.gpu.enabled)) }}
{{- range $flag, $given := $settings }}
{{- range ternary $given (list $given) (kindIs "slice" $given) }}
{{- if kindIs "string" . }}
- {{ printf "--%s=%s" $flag . | quote }}
{{- else if kindIs "bool" . }}
{{- if . }}
- --{{ $flag }}
{{- end }}
{{- else }}
- --{{ $flag }}={{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
