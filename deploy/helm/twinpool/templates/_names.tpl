{{/* Starts with a letter, and leaves room for a hash within a RayJob's 47 characters. */}}
{{- define "twinpool.name" -}}
{{- $prefix := ternary "" "twinpool-" (hasPrefix "twinpool" .Release.Name) -}}
{{- print $prefix .Release.Name | replace "." "-" | trunc 38 | trimAll "-" -}}
{{- end }}

{{/* KubeRay ignores edits to a RayJob, so whatever needs a restart must change its name. */}}
{{- define "twinpool.jobName" -}}
{{- $inputs := list (include "twinpool.jobSpec" .) (include "twinpool.files" .) .Values.secrets -}}
{{ include "twinpool.name" . }}-{{ toJson $inputs | sha256sum | trunc 8 }}
{{- end }}

{{- define "twinpool.secretName" -}}
{{ .Values.secrets.existingSecret | default (include "twinpool.name" .) }}
{{- end }}

{{/* Empty for Twinpool's own. Values that are reused from an older release name no engine. */}}
{{- define "twinpool.otherEngine" -}}
{{- if has .Values.engine (list "vllm" "sglang") }}{{ .Values.engine }}{{ end }}
{{- end }}

{{- define "twinpool.image" -}}
{{- $kind := include "twinpool.otherEngine" . | default .Values.device -}}
{{- $tag := .Values.image.tag | default (print .Chart.AppVersion "-" $kind) -}}
{{ print .Values.image.repository ":" $tag | quote }}
{{- end }}

{{- define "twinpool.selector" -}}
app.kubernetes.io/name: twinpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "twinpool.routerSelector" -}}
{{ include "twinpool.selector" . }}
ray.io/node-type: head
{{- end }}

{{- define "twinpool.labels" -}}
{{ include "twinpool.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "twinpool.metadata" -}}
name: {{ include "twinpool.name" . }}
labels: {{- include "twinpool.labels" . | nindent 2 }}
{{- end }}

{{/* The router's ports, by name. */}}
{{- define "twinpool.ports" -}}
http: 8000
{{- with get .Values.options "grpc-port" }}
grpc: {{ int . }}
{{- end }}
{{- end }}
