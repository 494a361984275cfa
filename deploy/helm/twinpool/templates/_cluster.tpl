{{- define "twinpool.jobSpec" -}}
entrypoint: sh /etc/twinpool/run.sh twinpool serve --config /etc/twinpool/serve.yaml
# The other modes submit only once the head is ready, which it is only once the router is.
submissionMode: SidecarMode
backoffLimit: {{ int .Values.restarts }}
preRunningDeadlineSeconds: {{ int .Values.startSeconds }}
shutdownAfterJobFinishes: true
ttlSecondsAfterFinished: 600  # to read why it failed
rayClusterSpec:
  rayVersion: {{ quote .Values.image.rayVersion }}
  authOptions:
    mode: token
    {{- with .Values.secrets.rayTokenSecret }}
    secretName: {{ quote . }}
    {{- end }}
  {{- if or .Values.prefill.maxGroups .Values.decode.maxGroups }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int .Values.idlePodSeconds }}
    securityContext: {{ toJson .Values.securityContext }}
  {{- end }}
  headGroupSpec: {{- include "twinpool.head" . | nindent 4 }}
  workerGroupSpecs:
  {{- if .Values.sharedPod.enabled }}
    - groupName: pools
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      {{- $contents := list }}
      {{- range $pool := list .Values.prefill .Values.decode }}
        {{- range until (int $pool.groups) }}{{ $contents = append $contents $pool }}{{ end }}
      {{- end }}
      {{- include "twinpool.worker" (list . .Values.sharedPod $contents) | nindent 6 }}
  {{- else }}
  {{- range $role := list "prefill" "decode" }}
  {{- $pool := get $.Values $role }}
  {{- if or $pool.groups $pool.maxGroups }}
    - groupName: {{ $role }}
      labels: {pool: {{ $role }}}
      replicas: {{ $pool.groups }}
      minReplicas: {{ $pool.groups }}
      maxReplicas: {{ max $pool.groups $pool.maxGroups }}
      {{- include "twinpool.worker" (list $ $pool (list $pool)) | nindent 6 }}
  {{- end }}
  {{- end }}
  {{- end }}
{{- end }}

{{- define "twinpool.head" -}}
rayStartParams:
  num-cpus: "0"
  num-gpus: "0"
  object-store-memory: "100000000"  # no object is ever stored
template:
  {{- include "twinpool.pod" (list . .Values.head) | nindent 2 }}
      - name: files
        configMap: {name: {{ include "twinpool.name" . }}}
    containers:
      - name: ray-head
        {{- include "twinpool.container" . | nindent 8 }}
          {{- range list "api-key" "admin-key" "cluster-secret" }}
          - name: TWINPOOL_{{ . | upper | replace "-" "_" }}
            valueFrom:
              secretKeyRef: {name: {{ include "twinpool.secretName" $ | quote }}, key: {{ . }}}
          {{- end }}
          - {name: RAY_JOB_STOP_WAIT_TIME_S, value: {{ include "twinpool.afterDrain" (list . 10) | quote }}}
          {{- /* The KV pool is sized before the pods join. An older image passes over a variable. */}}
          {{- range $role := list "prefill" "decode" }}
          {{- $pool := get $.Values $role }}
          {{- if and (eq $.Values.device "cpu") (or $pool.groups $pool.maxGroups) }}
          - {name: TWINPOOL_{{ upper $role }}_MEMORY_GIB, value: {{ include "twinpool.shardMemory" (list $ $pool) | quote }}}
          {{- end }}
          {{- end }}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          - {name: cache, mountPath: /cache}
          - {name: files, mountPath: /etc/twinpool, readOnly: true}
        # Naming any port takes KubeRay's defaults off the head's own Service.
        ports:
          - {name: gcs-server, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
          {{- range $name, $port := include "twinpool.ports" . | fromYaml }}
          - {name: {{ $name }}, containerPort: {{ $port }}}
          {{- end }}
        resources:
          {{- $size := dict "cpu" .Values.head.cpus "memory" (print .Values.head.memoryGi "Gi") }}
          requests: {{ toJson $size }}
          limits: {{ toJson $size }}
        # KubeRay adds the liveness probes. They ask only Ray, so a slow load is never cut short.
        readinessProbe:
          httpGet: {path: /ready, port: http}
          periodSeconds: 2
          timeoutSeconds: 2
          failureThreshold: 3
        lifecycle:
          preStop:
            exec:
              command: [sh, /etc/twinpool/stop.sh]
{{- end }}

{{/* Takes the chart and a margin in seconds. Nothing may be killed while requests still drain. */}}
{{- define "twinpool.afterDrain" -}}
{{- $drain := get (index . 0).Values.options "drain-timeout" | toString | trim | float64 | ceil }}
{{- add (max 25 $drain) (index . 1) }}
{{- end }}

{{/* Takes the chart and a pool. In a shared pod, every shard has an equal part of the GiB. */}}
{{- define "twinpool.shardMemory" -}}
{{- $values := (index . 0).Values }}
{{- if $values.sharedPod.enabled }}
  {{- $memory := 0 }}{{ $shards := 0 }}
  {{- range list $values.prefill $values.decode }}
    {{- $memory = add $memory (mul .groups .dpSize .tpSize .memoryGiPerShard) }}
    {{- $shards = add $shards (mul .groups .dpSize .tpSize) }}
  {{- end }}
  {{- divf $memory $shards }}
{{- else }}
  {{- (index . 1).memoryGiPerShard }}
{{- end }}
{{- end }}

{{/* Takes the chart, the pod's placement, and the pool of each group that the pod holds. */}}
{{- define "twinpool.worker" -}}
{{- $chart := index . 0 }}
{{- $placement := index . 1 }}
{{- $cpus := 0 }}{{ $memory := 0 }}{{ $gpus := 0 }}
{{- range index . 2 }}
  {{- $cpus = add $cpus (mul .dpSize .tpSize .cpusPerShard) }}
  {{- $memory = add $memory (mul .dpSize .tpSize .memoryGiPerShard) }}
  {{- $gpus = add $gpus (mul .dpSize .tpSize) }}
{{- end }}
{{- $size := merge (dict "cpu" $cpus "memory" (print $memory "Gi")) $placement.extraResources }}
{{- if ne $chart.Values.device "cuda" }}
  {{- $gpus = 0 }}
{{- else }}
  {{- $_ := set $size $chart.Values.gpuResource $gpus }}
{{- end -}}
rayStartParams:
  num-gpus: {{ quote $gpus }}
  object-store-memory: "100000000"
template:
  {{- include "twinpool.pod" (list $chart $placement) | nindent 2 }}
    automountServiceAccountToken: false
    containers:
      - name: ray-worker
        {{- include "twinpool.container" $chart | nindent 8 }}
          # On SIGTERM, Ray keeps the ranks up for this long, while the router moves their streams.
          - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ include "twinpool.afterDrain" (list $chart 20) | quote }}}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          - {name: cache, mountPath: /cache}
        resources:
          requests: {{ toJson $size }}
          limits: {{ toJson $size }}
{{- end }}

{{/* A pod template as far as its volumes, to which the caller may add. */}}
{{- define "twinpool.pod" -}}
{{- $chart := index . 0 }}
{{- $placement := index . 1 }}
{{- $cache := $chart.Values.modelCache -}}
metadata:
  labels: {{- include "twinpool.selector" $chart | nindent 4 }}
  annotations: {{ toJson $placement.podAnnotations }}
spec:
  {{- include "twinpool.podBasics" $chart | nindent 2 }}
  terminationGracePeriodSeconds: {{ include "twinpool.afterDrain" (list $chart 35) }}
  nodeSelector: {{ toJson $placement.nodeSelector }}
  tolerations: {{ toJson $placement.tolerations }}
  affinity: {{ toJson $placement.affinity }}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $chart.Values.shmSize }}}
    - name: cache
      {{- if and $cache.existingClaim $cache.hostPath }}
      {{- fail "Set only one of modelCache.existingClaim and modelCache.hostPath." }}
      {{- else if $cache.existingClaim }}
      persistentVolumeClaim: {claimName: {{ quote $cache.existingClaim }}}
      {{- else if $cache.hostPath }}
      hostPath: {path: {{ quote $cache.hostPath }}, type: Directory}
      {{- else }}
      emptyDir: {}
      {{- end }}
{{- end }}

{{- define "twinpool.podBasics" -}}
restartPolicy: Never
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A Ray container as far as its variables, to which the caller may add. */}}
{{- define "twinpool.container" -}}
image: {{ include "twinpool.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
env:
  - {name: RAY_worker_niceness, value: "0"}
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  - {name: HF_HOME, value: /cache/huggingface}
  - {name: NUMBA_CACHE_DIR, value: /cache/numba}
  - {name: TRITON_CACHE_DIR, value: /cache/triton}
  {{- if include "twinpool.otherEngine" . }}
  - {name: XDG_CACHE_HOME, value: /cache}  # for what the engine compiles
  {{- end }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "twinpool.secretName" . | quote }}, key: hub-token, optional: true}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
