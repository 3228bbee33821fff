{{- with .Values.workers.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "workers.autoscaling.minReplicas is above maxReplicas." }}
{{- end }}
{{- $name := include "gradsight.name" $ }}
{{- $url := printf "http://%s.%s.svc:%d/metrics" $name $.Release.Namespace (int $.Values.service.port) }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ $name }}
  labels: {{- include "gradsight.labels" $ | nindent 4 }}
spec:
  secretTargetRef:
    - parameter: token
      name: {{ include "gradsight.keysSecret" $ | quote }}
      key: autoscaler-key
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "gradsight.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-worker
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  # The larger wish counts. The second trigger keeps a worker for an evaluation whose images are all
  # measured, but whose stages, such as a repair's training, are still running.
  triggers:
    - type: metrics-api
      authenticationRef: {name: {{ $name }}}
      metadata:
        url: {{ $url }}
        authMode: bearer
        format: prometheus
        valueLocation: gradsight_evaluation_images_pending
        targetValue: {{ int .imagesPerWorker | quote }}
    - type: metrics-api
      authenticationRef: {name: {{ $name }}}
      metadata:
        url: {{ $url }}
        authMode: bearer
        format: prometheus
        valueLocation: gradsight_evaluations{status="running"}
        targetValue: "1"
{{- end }}
{{- end }}
