{{- define "pgmemtrace.monitoringMetadata" }}
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "pgmemtrace.labels" . | fromYaml) .Values.metrics.labels | toJson }}
{{- end }}

{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{- include "pgmemtrace.monitoringMetadata" . }}
spec:
  selector:
    matchLabels: {{- include "pgmemtrace.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # A series keeps the namespace, pod and container of its PostgreSQL, and its instance is the node.
      honorLabels: true
      relabelings:
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
{{- end }}

{{- if .Values.metrics.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{- include "pgmemtrace.monitoringMetadata" . }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
