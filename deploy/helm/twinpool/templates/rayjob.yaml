apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "twinpool.jobName" . }}
  labels: {{- include "twinpool.labels" . | nindent 4 }}
spec: {{- include "twinpool.jobSpec" . | nindent 2 }}
