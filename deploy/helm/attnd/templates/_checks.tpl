{{/* The rules between values, which read better here than as a schema's errors. */}}
{{- define "attnd.checkValues" -}}
{{- $owners := dict
  "listen" "its Service" "admin-listen" "its Service" "device" "gpu.count"
  "advertise-address" "advertiseAddress" "cache-drain-time" "shutdown.cacheSeconds"
  "shutdown-grace" "shutdown.graceSeconds" "tls-cert" "tls.secretName" "tls-key" "tls.secretName"
  "tls-client-ca" "tls.clientCaSecretName" "token-file" "tokens.secretName"
  "region-socket" "sharedMemory.enabled" "max-region-bytes" "sharedMemory.maxBytes"
  "cuda-ipc" "sharedMemory.cudaIpc" "store" "store.volume or store.s3" }}
{{- range $flag, $owner := $owners }}
{{- if hasKey $.Values.flags $flag }}
{{- fail (printf "flags.%s: the chart sets this flag, from %s" $flag $owner) }}
{{- end }}
{{- end }}
{{- include "attnd.checkStore" . }}
{{- include "attnd.checkTraces" . }}
{{- if and .Values.tls.clientCaSecretName (not .Values.tls.secretName) }}
{{- fail "tls.clientCaSecretName needs tls.secretName" }}
{{- end }}
{{- if and .Values.sharedMemory.cudaIpc (not (and .Values.sharedMemory.enabled .Values.gpu.count)) }}
{{- fail "sharedMemory.cudaIpc needs sharedMemory.enabled and a GPU" }}
{{- end }}
{{- range .Values.sidecars }}
{{- if eq .name "attnd" }}
{{- fail "sidecars: got the name attnd, which is the server's container" }}
{{- end }}
{{- end }}
{{- range .Values.extraEnv }}
{{- if has .name (list "POD_IP" "POD_NAME") }}
{{- fail (printf "extraEnv: got %s, which the chart sets" .name) }}
{{- else if hasPrefix "ATTND_" .name }}
{{- fail (printf "extraEnv: got %s, which stands for a flag: set it in flags" .name) }}
{{- end }}
{{- end }}
{{- range .Values.extraVolumes }}
{{- if has .name (list "tls" "client-ca" "tokens" "regions") }}
{{- fail (printf "extraVolumes: got the name %s, which is one of the chart's own volumes" .name) }}
{{- end }}
{{- end }}
{{- range list "max-queue-bytes" "cache-bytes" }}
{{- if not (or $.Values.gpu.count (hasKey $.Values.flags .)) }}
{{- fail (printf "gpu.count 0 needs flags.%s, which counts toward the memory limit: see values-cpu.yaml" .) }}
{{- end }}
{{- end }}
{{- /* The server refuses these two as well, but only once a working pod has been replaced. */}}
{{- $buffers := get .Values.flags "max-buffer-bytes" }}
{{- $least := max 16 (mul 4 (include "attnd.mebibytes" (get .Values.flags "max-message-bytes"))) }}
{{- if lt (include "attnd.mebibytes" $buffers | int64) $least }}
{{- fail (printf "flags.max-buffer-bytes: got %s, expected at least %dMiB, for this flags.max-message-bytes" $buffers $least) }}
{{- end }}
{{- $drain := include "attnd.drainSeconds" . | atoi }}
{{- if gt $drain 86400 }}
{{- $slow := gt (include "attnd.cacheSeconds" . | atoi) (int .Values.shutdown.cacheSeconds) }}
{{- $part := ternary "the hand-over at store.writeMiBPerSecond" "shutdown.cacheSeconds" $slow }}
{{- fail (printf "%s + shutdown.graceSeconds: got %d, expected at most 86400" $part $drain) }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is more than autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
