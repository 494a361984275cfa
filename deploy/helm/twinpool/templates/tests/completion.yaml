apiVersion: v1
kind: Pod
metadata:
  name: {{ include "twinpool.name" . }}-test
  labels: {{- include "twinpool.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "twinpool.podBasics" . | nindent 2 }}
  automountServiceAccountToken: false
  nodeSelector: {{ toJson .Values.head.nodeSelector }}
  tolerations: {{ toJson .Values.head.tolerations }}
  containers:
    - name: completion
      image: {{ include "twinpool.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{ toJson .Values.securityContext }}
      command: [twinpool, bench, "http://{{ include "twinpool.name" . }}:{{ .Values.service.port }}"]
      args: [--requests, "1", --output-len, "8"]
      env:
        - name: TWINPOOL_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "twinpool.secretName" . | quote }}, key: api-key}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: 1, memory: 512Mi}
