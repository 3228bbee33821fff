{{- /* A key that the server made for itself would be printed, and so reach the cluster's logs. */}}
{{- if not .Values.apiKeys.existingSecret }}
{{- $name := include "gradsight.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "gradsight.labels" . | nindent 4 }}
data:
  api-keys: {{ get $kept "api-keys" | default (printf "default:%s" (randAlphaNum 48) | b64enc) | quote }}
  autoscaler-key: {{ get $kept "autoscaler-key" | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
