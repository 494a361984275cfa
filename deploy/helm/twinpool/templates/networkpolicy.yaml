{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "twinpool.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "twinpool.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Every port, since Ray, the mailboxes and the KV transports each bind whichever is free.
    - from:
        - podSelector:
            matchLabels: {{- include "twinpool.selector" . | nindent 14 }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports:
        {{- range $name, $_ := include "twinpool.ports" . | fromYaml }}
        - port: {{ $name }}
        {{- end }}
    - from: {{ toJson .Values.networkPolicy.operator }}
      ports:
        - port: dashboard
{{- end }}
