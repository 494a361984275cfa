{{- $given := .Values.secrets }}
{{- if not $given.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "twinpool.name" .)).data | default dict }}
{{- $keys := dict "api-key" $given.apiKey "admin-key" $given.adminKey "cluster-secret" $given.clusterSecret }}
apiVersion: v1
kind: Secret
metadata: {{- include "twinpool.metadata" . | nindent 2 }}
data:
  {{- range $key, $value := $keys }}
  {{ $key }}: {{ b64enc $value | default (get $kept $key) | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- with $given.hubToken }}
  hub-token: {{ b64enc . | quote }}
  {{- end }}
{{- else if or $given.apiKey $given.adminKey $given.clusterSecret $given.hubToken }}
{{- fail "With secrets.existingSecret, put every key in that Secret." }}
{{- end }}
