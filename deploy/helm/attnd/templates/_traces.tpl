{{/*
The export of traces. `helm upgrade --reuse-values` on an older release gives no `traces`, so every
value is read with `dig`.
*/}}

{{- define "attnd.tracesEndpoint" -}}
{{ dig "traces" "endpoint" "" .Values.AsMap }}
{{- end }}

{{- define "attnd.tracesEnv" -}}
{{- if include "attnd.tracesEndpoint" . }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ include "attnd.tracesEndpoint" . | quote }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ dig "traces" "protocol" "http/protobuf" .Values.AsMap | quote }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ dig "traces" "ratio" 0 .Values.AsMap | toJson | quote }}}
- name: OTEL_RESOURCE_ATTRIBUTES
  value: {{ printf "k8s.namespace.name=%s,k8s.pod.name=$(POD_NAME)" .Release.Namespace | quote }}
{{- with dig "traces" "headersSecretName" "" .Values.AsMap }}
- name: OTEL_EXPORTER_OTLP_HEADERS
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: headers}
{{- end }}
{{- end }}
{{- end }}

{{- define "attnd.checkTraces" -}}
{{- $own := include "attnd.tracesEnv" . | fromYamlArray }}
{{- range $extra := .Values.extraEnv }}
{{- range $own }}
{{- if eq .name $extra.name }}
{{- fail (printf "extraEnv: got %s, which the chart sets from traces" .name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
