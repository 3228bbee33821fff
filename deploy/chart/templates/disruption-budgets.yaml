{{- if .Values.disruptionBudget.enabled }}
{{- range ternary (list "server") (list "server" "worker") (empty (include "gradsight.hasWorkers" .)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "gradsight.name" $ }}-{{ . }}
  labels: {{- include "gradsight.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gradsight.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}
