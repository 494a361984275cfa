apiVersion: v1
kind: Service
metadata:
  {{- include "twinpool.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "twinpool.routerSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    {{- with (include "twinpool.ports" . | fromYaml).grpc }}
    - {name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
