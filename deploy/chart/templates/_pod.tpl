{{/* The variables of a container. It takes `root`, `component` and that component's `values`. */}}
{{- define "gradsight.env" -}}
{{- $all := .root.Values -}}
{{- $isServer := eq .component "server" -}}
{{- $settings := dict "HOST" "0.0.0.0" "DATA_DIR" "/data" "CACHE_DIR" "/cache/gradsight" -}}
{{- $_ := set $settings (ternary "PORT" "WORKER_HEALTH_PORT" $isServer) 8000 -}}
{{- with $all.models }}{{ $_ := set $settings "MODELS" (join "," .) }}{{ end -}}
{{- with $all.allowedUrls }}{{ $_ := set $settings "ALLOWED_URLS" (join "," .) }}{{ end -}}
{{- if and $isServer (include "gradsight.hasWorkers" .root) -}}
{{- $_ := set $settings "EMBEDDED_WORKER" false -}}
{{- end -}}
{{/* An image without CUDA then fails, where `auto` would leave the GPU idle. */}}
{{- if .values.gpu }}{{ $_ := set $settings "DEVICE" "cuda" }}{{ end -}}
{{- range $name, $value := $all.settings }}{{ $_ := set $settings $name $value }}{{ end -}}
# The image's home folder is read-only here.
- name: HOME
  value: /tmp
{{- range $name, $value := $settings }}
- name: GRADSIGHT_{{ $name }}
  {{- /* Without toJson, 64000000 would become 6.4e+07. */}}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- with $all.database.existingSecret }}
- name: GRADSIGHT_DATABASE_URL
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: {{ quote $all.database.key }}}
{{- end }}
{{- if $isServer }}
{{- $secret := include "gradsight.keysSecret" .root | quote }}
{{- if $all.workers.autoscaling.enabled }}
- name: USER_KEYS
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: api-keys}
- name: AUTOSCALER_KEY
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: autoscaler-key}
- name: GRADSIGHT_API_KEYS
  value: $(USER_KEYS),autoscaler:$(AUTOSCALER_KEY)
{{- else }}
- name: GRADSIGHT_API_KEYS
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: api-keys}
{{- end }}
{{- end }}
{{- with $all.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A server's or a worker's pod. It takes the same. */}}
{{- define "gradsight.pod" -}}
{{- $all := .root.Values -}}
{{- $name := include "gradsight.name" .root -}}
{{- $isServer := eq .component "server" -}}
{{- $resources := deepCopy (.values.resources | default dict) -}}
{{- $tolerations := .values.tolerations | default list -}}
{{- if .values.gpu -}}
{{- $resources = merge $resources (dict "limits" (dict $all.gpuResource 1)) -}}
{{- $tolerations = append $tolerations (dict "key" $all.gpuResource "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
metadata:
  labels:
    {{- include "gradsight.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
  {{- with .values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ $all.serviceAccount.existingName | default $name | quote }}
  automountServiceAccountToken: false
  # A Service's variables, such as GRADSIGHT_PORT=tcp://10.0.0.1:8000, would look like settings.
  enableServiceLinks: false
  # As process 1, Python would ignore SIGTERM until its models are loaded.
  shareProcessNamespace: true
  # After the 5 s of preStop, requests get 20 s to finish, and evaluations 15 s to store their rows.
  terminationGracePeriodSeconds: 60
  securityContext: {{- toYaml $all.podSecurityContext | nindent 4 }}
  {{- with $all.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .values.nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .values.affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ printf "%s:%s" $all.image.repository ($all.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      command: [gradsight]
      args: [{{ ternary "serve" "worker" $isServer }}]
      env: {{- include "gradsight.env" . | nindent 8 }}
      {{- with $all.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - {name: http, containerPort: 8000}
      # The port opens once the models are loaded. Neither route looks at a key or at the Host.
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div $all.startupSeconds 5 }}
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
      # Only a fault of the device fails /readyz, and one that lasts five minutes needs a restart.
      livenessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 20
        timeoutSeconds: 10
        failureThreshold: 15
      {{- if $isServer }}
      # Requests still arrive until every node has dropped the pod from the Service.
      lifecycle:
        preStop:
          exec: {command: [sleep, "5"]}
      {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      securityContext: {{- toYaml $all.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        {{- with $all.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: {{ $all.persistence.existingClaim | default (printf "%s-data" $name) | quote }}
    - {name: cache, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- with $all.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
