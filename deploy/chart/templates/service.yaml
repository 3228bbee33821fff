apiVersion: v1
kind: Service
metadata:
  name: {{ include "gradsight.name" . }}
  labels: {{- include "gradsight.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
  selector:
    {{- include "gradsight.selector" . | nindent 4 }}
    app.kubernetes.io/component: server
