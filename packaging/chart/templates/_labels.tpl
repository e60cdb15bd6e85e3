{{- define "pgmemtrace.labels" -}}
app.kubernetes.io/name: pgmemtrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
