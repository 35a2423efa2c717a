{{/* 52 characters leave room for the revision hash in a StatefulSet's pod labels. */}}
{{- define "attnd.name" -}}
{{- $name := ternary .Release.Name (printf "%s-attnd" .Release.Name) (contains "attnd" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 52 | trimAll "-" -}}
{{- end }}

{{- define "attnd.host" -}}
{{ include "attnd.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "attnd.labels" -}}
app.kubernetes.io/name: attnd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Selects the servers, and not the test pod. A StatefulSet's selector can never change. */}}
{{- define "attnd.serverLabels" -}}
{{ include "attnd.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "attnd.testLabels" -}}
{{ include "attnd.labels" . }}
app.kubernetes.io/component: test
{{- end }}

{{- define "attnd.metadata" -}}
name: {{ include "attnd.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "attnd.serverLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* From SIGTERM to the exit, at most: the caches, and then the last requests. */}}
{{- define "attnd.drainSeconds" -}}
{{ add (include "attnd.cacheSeconds" .) .Values.shutdown.graceSeconds }}
{{- end }}

{{/* The preStop sleep, the drain, and a margin. */}}
{{- define "attnd.terminationSeconds" -}}
{{ add .Values.shutdown.delaySeconds (include "attnd.drainSeconds" .) 5 }}
{{- end }}

{{/* The user is the image's, or the platform's choice. */}}
{{- define "attnd.podSecurity" -}}
runAsNonRoot: true
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* What the servers and the test pod share. */}}
{{- define "attnd.pod" -}}
automountServiceAccountToken: false
# A Service named attnd would otherwise put ATTND_* variables among the flags' own.
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.count }}
{{- $taint := dict "key" .Values.gpu.resourceName "operator" "Exists" "effect" "NoSchedule" }}
{{- $tolerations = append $tolerations $taint }}
{{- end }}
{{- with $tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "attnd.container" -}}
{{- $tag := printf "%s%s" .Chart.AppVersion (ternary "-cpu" "" (empty .Values.gpu.count)) -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/*
Volumes and their mounts, from a dict of NAME: (SECRET KEY...), which appear as /etc/attnd/NAME/KEY.
There is no subPath, since the kubelet never updates one. Any user that mounts one may read it.
*/}}
{{- define "attnd.secretVolumes" -}}
{{- range $name, $source := . }}
- name: {{ $name }}
  secret:
    secretName: {{ first $source | quote }}
    defaultMode: 292 # 0444
    items:
      {{- range rest $source }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
{{- end }}

{{- define "attnd.secretMounts" -}}
{{- range $name, $_ := . }}
- {name: {{ $name }}, mountPath: /etc/attnd/{{ $name }}, readOnly: true}
{{- end }}
{{- end }}

{{/* The port of a URL. An empty one stands for HTTPS. */}}
{{- define "attnd.portOf" -}}
{{- $url := urlParse . }}
{{- regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary 80 443 (eq $url.scheme "http")) }}
{{- end }}
