apiVersion: v1
kind: ConfigMap
metadata: {{- include "twinpool.metadata" . | nindent 2 }}
data: {{- include "twinpool.files" . | nindent 2 }}
