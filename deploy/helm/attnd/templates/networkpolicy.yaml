{{- if .Values.networkPolicy.enabled -}}
{{- $hasS3 := dig "store" "s3" "url" "" .Values.AsMap -}}
{{- $collector := include "attnd.tracesEndpoint" . -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "attnd.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "attnd.serverLabels" . | nindent 6 }}
  # The server opens no connection, except to S3 and to a collector of traces.
  policyTypes: [Ingress, Egress]
  {{- if .Values.networkPolicy.egress }}
  egress:
    {{- toYaml .Values.networkPolicy.egress | nindent 4 }}
  {{- else if or $hasS3 $collector }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        {{- if $hasS3 }}
        - {port: {{ include "attnd.portOf" (dig "store" "s3" "endpoint" "" .Values.AsMap) }}, protocol: TCP}
        {{- end }}
        {{- with $collector }}
        - {port: {{ include "attnd.portOf" . }}, protocol: TCP}
        {{- end }}
  {{- end }}
  {{- /* No rule may have an empty "from", which would admit everyone. */}}
  ingress:
    - ports:
        - port: 50051
      from:
        - podSelector:
            matchLabels:
              {{- include "attnd.testLabels" . | nindent 14 }}
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports:
        - port: 9464
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
