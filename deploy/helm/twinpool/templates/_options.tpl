{{/* What the head mounts at /etc/twinpool. Options go in a file, where no shell reads them. */}}
{{- define "twinpool.files" -}}
{{- $own := dict "model" .Values.model "device" .Values.device "host" "0.0.0.0" "port" 8000 }}
{{- /* The job is submitted before the worker pods have nodes or images. */}}
{{- $_ := set $own "resource-timeout" (int .Values.startSeconds) }}
{{- $engine := include "twinpool.otherEngine" . }}
{{- if $engine }}
  {{- $_ := set $own "engine" $engine }}
{{- end }}
{{- if not .Values.sharedPod.enabled }}
  {{- $_ := set $own "pool-label" "pool" }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
  {{- $pool := get $.Values $role }}
  {{- $_ := set $own $role $pool.groups }}
  {{- if or $pool.groups $pool.maxGroups }}
    {{- $_ := set $own (print $role "-dp-size") $pool.dpSize }}
    {{- $_ := set $own (print $role "-tp-size") $pool.tpSize }}
    {{- $_ := set $own (print $role "-cpus") $pool.cpusPerShard }}
  {{- end }}
  {{- if $pool.maxGroups }}
    {{- if $.Values.sharedPod.enabled }}
      {{- fail (print $role ".maxGroups needs a pod for each group. Turn sharedPod off.") }}
    {{- else if lt (int $pool.maxGroups) (int $pool.groups) }}
      {{- fail (print $role ".maxGroups is less than " $role ".groups.") }}
    {{- end }}
    {{- $_ := set $own (print "max-" $role) $pool.maxGroups }}
  {{- end }}
{{- end }}
{{- /* The router would refuse these too, but KubeRay is slow to notice a start that has failed. */}}
{{- if and (not .Values.prefill.groups) (eq (toString .Values.options.disaggregate) "always") }}
  {{- fail "options.disaggregate cannot be always when prefill.groups is 0." }}
{{- end }}
{{- if and (hasKey .Values.options "gpu-memory-utilization") (ne .Values.device "cuda") }}
  {{- fail "options.gpu-memory-utilization needs device: cuda." }}
{{- end }}
{{- $given := .Values.options }}
{{- $daisi := or (get $given "daisi-tools") (has (get $given "daisi-revision") (list "original" "current")) }}
{{- if and $daisi (kindIs "invalid" (index $given "grpc-port")) }}
  {{- fail "options.daisi-tools and options.daisi-revision need options.grpc-port." }}
{{- end }}
{{- if and (get $given "draft-model") (eq (toString (get $given "draft-tokens")) "0") }}
  {{- fail "options.draft-model needs options.draft-tokens above 0." }}
{{- end }}
{{- if and (get $given "draft-revision") (not (get $given "draft-model")) }}
  {{- fail "options.draft-revision needs options.draft-model." }}
{{- end }}
{{- if and (get $given "scale-down-delay") (not (or .Values.prefill.maxGroups .Values.decode.maxGroups)) }}
  {{- fail "options.scale-down-delay needs prefill.maxGroups or decode.maxGroups." }}
{{- end }}
{{- if and (hasKey $given "context-length") (hasKey $given "max-model-len") }}
  {{- fail "options.context-length is another name for options.max-model-len. Set only one." }}
{{- end }}
{{- range list "engine-python" "engine-args" "prefill-engine-args" "decode-engine-args" }}
  {{- if and (get $given .) (not $engine) }}
    {{- fail (print "options." . " needs engine: vllm or engine: sglang.") }}
  {{- end }}
{{- end }}
{{- if and (get $given "prefill-engine-args") (not (or .Values.prefill.groups .Values.prefill.maxGroups)) }}
  {{- fail "options.prefill-engine-args needs a prefill pool." }}
{{- end }}
{{- if and $engine (or (get $given "image-hosts") (gt (int (get $given "routers")) 1)) }}
  {{- fail "options.routers and options.image-hosts need engine: twinpool." }}
{{- end }}
{{- if and (eq $engine "vllm") (get $given "kv-cache-tokens") }}
  {{- fail "options.kv-cache-tokens does not apply to engine: vllm." }}
{{- end }}
{{- with get $given "quantization" }}
  {{- if ne . (ternary "fp8" "int8" (eq $.Values.device "cuda")) }}
    {{- fail (print "options.quantization cannot be " . " with device: " $.Values.device ".") }}
  {{- end }}
{{- end }}
{{- $elsewhere := list "dp-size" "tp-size" "pool-label" "max-prefill" "max-decode" "engine" }}
{{- $elsewhere = concat $elsewhere (list "data-parallel-size" "tensor-parallel-size" "model-path") }}
{{- $elsewhere = concat $elsewhere (list "prefill-dp-size" "prefill-tp-size" "prefill-cpus") }}
{{- $elsewhere = concat $elsewhere (list "prefill-memory-gib" "decode-memory-gib") }}
{{- $elsewhere = concat $elsewhere (list "no-auth" "tls-cert" "tls-key") }}
{{- $elsewhere = concat $elsewhere (list "api-key" "admin-key" "cluster-secret") (keys $own) }}
{{- range $option, $_ := .Values.options }}
  {{- if has $option $elsewhere }}
    {{- fail (print "The chart decides options." $option " from its other values. See values.yaml.") }}
  {{- end }}
{{- end -}}
serve.yaml: {{ merge $own .Values.options | toYaml | quote }}
{{ (.Files.Glob "files/*").AsConfig }}
{{- end }}
