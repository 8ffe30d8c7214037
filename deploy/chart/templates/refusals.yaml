{{- /* What values.schema.json cannot say, or cannot say with a remedy. */}}
{{- with .Values }}
{{- if not .model }}
{{- fail "set model to a Hugging Face id, or to a folder in one of the volumes" }}
{{- end }}
{{- if not .image.repository }}
{{- fail "set image.repository to where you pushed the image that the Dockerfile builds" }}
{{- end }}

{{- $most := int (ternary .autoscaling.maxReplicas .replicas .autoscaling.enabled) }}
{{- if and (gt $most 1) (not .store.shared) }}
{{- fail "several replicas need a shared store, or a load would reach one pod only; set store.shared, with a storage class or a claim that is ReadWriteMany" }}
{{- end }}
{{- if and (not .store.persistent) (or .store.shared .store.existingClaim) }}
{{- fail "store.shared and store.existingClaim need store.persistent" }}
{{- end }}

{{- $owned := dict "port" "service.port" "store-dir" "store" "drain-timeout" "drain.timeoutSeconds" "admin-token" "adminToken.secret" "api-key" "apiKey.secret" }}
{{- if .adapterDir }}
{{- $_ := set $owned "adapter-dir" "adapterDir" }}
{{- end }}
{{- range $flag, $value := $owned }}
{{- if hasKey $.Values.settings $flag }}
{{- fail (printf "settings.%s is the chart's to set; use %s" $flag $value) }}
{{- end }}
{{- end }}

{{- if .autoscaling.enabled }}
{{- if not .autoscaling.prometheusUrl }}
{{- fail "set autoscaling.prometheusUrl to the Prometheus that scrapes the pods" }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) $most }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
{{- if and .gateway.enabled (not (and .gateway.parentRefs .gateway.endpointPicker.service)) }}
{{- fail "set gateway.parentRefs to your Gateway, and gateway.endpointPicker.service to its picker" }}
{{- end }}
{{- end }}
