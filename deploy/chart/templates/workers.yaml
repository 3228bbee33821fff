{{- if include "gradsight.hasWorkers" . }}
{{- if not .Values.database.existingSecret }}
{{- fail "Workers need Postgres; set database.existingSecret to a Secret that holds its URL." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gradsight.name" . }}-worker
  labels: {{- include "gradsight.labels" . | nindent 4 }}
spec:
  {{- if not .Values.workers.autoscaling.enabled }}
  replicas: {{ .Values.workers.replicas }}
  {{- end }}
  # A worker that stops hands back its images, so an update needs no spare GPU.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "gradsight.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
  template:
    {{- include "gradsight.pod" (dict "root" . "component" "worker" "values" .Values.workers) | nindent 4 }}
{{- end }}
