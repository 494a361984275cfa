{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "twinpool.name" . }}
  labels: {{ merge (include "twinpool.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "twinpool.routerSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.podMonitor.interval }}
      authorization:
        credentials: {name: {{ include "twinpool.secretName" . | quote }}, key: api-key}
{{- end }}
