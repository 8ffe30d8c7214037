{{- $name := include "doraserve.name" . }}
{{- $values := .Values }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "doraserve.metadata" . | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $values.startupSeconds 600 }}
  strategy:
    {{- if $values.store.shared }}
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $values.rollingUpdate | nindent 6 }}
    {{- else }}
    # A second pod could not mount the store, or would have one of its own.
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "doraserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "doraserve.labels" . | fromYaml) $values.podLabels | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Service links would set DORASERVE_PORT=tcp://... for a Service named doraserve.
      enableServiceLinks: false
      # The hook's sleep counts against this. The last 15 s are for the engine to stop.
      terminationGracePeriodSeconds: {{ add $values.drain.preStopSeconds $values.drain.timeoutSeconds 15 }}
      securityContext:
        {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
        {{- merge $restricted $values.podSecurityContext | toYaml | nindent 8 }}
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $field, $value := $values.pod }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: doraserve
          image: "{{ $values.image.repository }}:{{ $values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - serve
            - {{ quote $values.model }}
            - --store-dir=/data/store
            - --drain-timeout={{ int $values.drain.timeoutSeconds }}
            {{- if $values.adapterDir }}
            - --adapter-dir=/adapters
            {{- end }}
            {{- include "doraserve.settings" . | trim | nindent 12 }}
          env:
            {{- $admin := dict "secret" (include "doraserve.adminSecret" .) "key" $values.adminToken.key }}
            {{- range $variable, $from := dict "DORASERVE_ADMIN_TOKEN" $admin "DORASERVE_API_KEY" $values.apiKey "HF_TOKEN" $values.hubToken }}
            {{- if $from.secret }}
            {{- include "doraserve.secretVariable" (merge (dict "variable" $variable) $from) | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with $values.extraEnvFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          lifecycle:
            # After SIGTERM new calls get a 503, so it must wait until no proxy sends any.
            preStop:
              sleep:
                seconds: {{ int $values.drain.preStopSeconds }}
          resources:
            {{- $gpu := ternary (dict "limits" (dict $values.gpu.resource 1)) dict $values.gpu.enabled }}
            {{- merge (deepCopy $values.resources) $gpu | toYaml | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: models, mountPath: /models}
            - {name: store, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $values.adapterDir }}
            - {name: adapters, mountPath: /adapters, readOnly: true}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: models
          {{- $values.modelCache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: store
          {{- if $values.store.persistent }}
          persistentVolumeClaim:
            claimName: {{ $values.store.existingClaim | default $name | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $values.adapterDir }}
        - name: adapters
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
