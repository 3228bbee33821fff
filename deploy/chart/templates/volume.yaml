{{- if not .Values.persistence.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "gradsight.name" . }}-data
  labels: {{- include "gradsight.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  {{- $usual := ternary "ReadWriteOnce" "ReadWriteMany" (empty .Values.database.existingSecret) }}
  accessModes: [{{ .Values.persistence.accessMode | default $usual }}]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.persistence.size }}
{{- end }}
