{{/*
The store of saved contexts and hand-overs. `helm upgrade --reuse-values` on an older release gives
no `store`, so every value is read with `dig`.
*/}}

{{- define "attnd.storeClaim" -}}
{{ dig "store" "volume" "claimName" "" .Values.AsMap }}
{{- end }}

{{/* The value of --store, or nothing. */}}
{{- define "attnd.storeUrl" -}}
{{- if include "attnd.storeClaim" . }}file:/var/lib/attnd/store
{{- else }}{{ dig "store" "s3" "url" "" .Values.AsMap }}
{{- end }}
{{- end }}

{{/* The variables that the S3 client reads. */}}
{{- define "attnd.storeEnv" -}}
{{- $s3 := dig "store" "s3" dict .Values.AsMap }}
{{- if $s3.url }}
{{- range $name, $value := dict "AWS_REGION" $s3.region "AWS_ENDPOINT_URL" $s3.endpoint }}
{{- if $value }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- if $s3.caSecretName }}
- {name: AWS_CA_BUNDLE, value: /etc/attnd/store-ca/ca.crt}
{{- end }}
{{- range $name, $optional := dict "AWS_ACCESS_KEY_ID" false "AWS_SECRET_ACCESS_KEY" false "AWS_SESSION_TOKEN" true }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ quote $s3.secretName }}, key: {{ $name }}, optional: {{ $optional }}}
{{- end }}
{{- end }}
{{- end }}

{{/*
The value of --cache-drain-time. With a store, it is long enough to write full pools there. A GPU's
pool that is left at its default counts as half of 80 GiB.
*/}}
{{- define "attnd.cacheSeconds" -}}
{{- $seconds := int64 .Values.shutdown.cacheSeconds }}
{{- if include "attnd.storeUrl" . }}
{{- $pool := include "attnd.mebibytes" (get .Values.flags "cache-bytes" | default "40GiB") }}
{{- $held := add (mul $pool (max 1 .Values.gpu.count)) (include "attnd.hostCache" .) }}
{{- $seconds = max $seconds (add 10 (div $held (dig "store" "writeMiBPerSecond" 200 .Values.AsMap))) }}
{{- end }}
{{- $seconds }}
{{- end }}

{{/* In MiB. */}}
{{- define "attnd.hostCache" -}}
{{ include "attnd.mebibytes" (get .Values.flags "host-cache-bytes" | default "0MiB") }}
{{- end }}

{{/* A pod has one fsGroup. It owns the region socket and the store's volume. */}}
{{- define "attnd.fsGroup" -}}
{{- $ofRegions := and .Values.sharedMemory.enabled .Values.sharedMemory.fsGroup }}
{{- $ofStore := and (include "attnd.storeClaim" .) (dig "store" "volume" "fsGroup" nil .Values.AsMap) }}
{{- with or $ofStore $ofRegions }}{{ int64 . }}{{ end }}
{{- end }}

{{- define "attnd.checkStore" -}}
{{- $s3 := dig "store" "s3" dict .Values.AsMap }}
{{- $claim := include "attnd.storeClaim" . }}
{{- if and $claim $s3.url }}
{{- fail "store: got both volume.claimName and s3.url, expected one" }}
{{- end }}
{{- if and $s3.url (not $s3.secretName) }}
{{- fail "store.s3.url needs store.s3.secretName" }}
{{- end }}
{{- if and (not $s3.url) (or $s3.secretName $s3.endpoint $s3.region $s3.caSecretName) }}
{{- fail "store.s3: got settings, but no url" }}
{{- end }}
{{- range .Values.extraVolumes }}
{{- if or (and $claim (eq .name "store")) (and $s3.caSecretName (eq .name "store-ca")) }}
{{- fail (printf "extraVolumes: got the name %s, which is one of the chart's own volumes" .name) }}
{{- end }}
{{- end }}
{{- $own := include "attnd.storeEnv" . | fromYamlArray }}
{{- range $extra := .Values.extraEnv }}
{{- range $own }}
{{- if eq .name $extra.name }}
{{- fail (printf "extraEnv: got %s, which the chart sets from store.s3" .name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
