{{- if and (gt (int .Values.server.replicas) 1) (not .Values.database.existingSecret) }}
{{- fail "Several servers need Postgres; set database.existingSecret, or server.replicas=1." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gradsight.name" . }}
  labels: {{- include "gradsight.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.server.replicas }}
  strategy:
    {{- if not .Values.database.existingSecret }}
    type: Recreate # SQLite's queue has one process, and its volume one node.
    {{- else if or .Values.server.gpu (eq .Values.persistence.accessMode "ReadWriteOnce") }}
    type: RollingUpdate # A further pod could wait for ever for the old one's GPU or volume.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "gradsight.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    {{- include "gradsight.pod" (dict "root" . "component" "server" "values" .Values.server) | nindent 4 }}
