{{/* It leaves room for a suffix within the 63 characters of a name. */}}
{{- define "gradsight.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gradsight" .Release.Name) (contains "gradsight" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "gradsight.selector" -}}
app.kubernetes.io/name: gradsight
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gradsight.labels" -}}
{{ include "gradsight.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gradsight.keysSecret" -}}
{{ .Values.apiKeys.existingSecret | default (printf "%s-keys" (include "gradsight.name" .)) }}
{{- end }}

{{/* This is "true" or empty, since a template can give only text. */}}
{{- define "gradsight.hasWorkers" -}}
{{- if or .Values.workers.replicas .Values.workers.autoscaling.enabled }}true{{ end -}}
{{- end }}
