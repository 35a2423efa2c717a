{{- include "attnd.checkValues" . }}
{{- $shared := .Values.sharedMemory }}
{{- $running := list . (lookup "apps/v1" "StatefulSet" .Release.Namespace (include "attnd.name" .)) }}
{{- $replicas := include "attnd.replicas" $running }}
{{- $claim := include "attnd.storeClaim" . }}
{{- $secrets := dict -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "attnd.metadata" . | nindent 2 }}
  {{- if and $replicas .Values.autoscaling.enabled }}
  annotations:
    attnd/repeats-replicas: "true"
  {{- end }}
spec:
  serviceName: {{ include "attnd.name" . }}
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  podManagementPolicy: {{ include "attnd.podManagementPolicy" $running }}
  selector:
    matchLabels:
      {{- include "attnd.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "attnd.serverLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "attnd.pod" . | nindent 6 }}
      securityContext:
        {{- include "attnd.podSecurity" . | nindent 8 }}
        {{- with include "attnd.fsGroup" . }}
        # The region socket and the store's files inherit this group from their volumes.
        fsGroup: {{ . }}
        {{- if $claim }}
        # Otherwise the kubelet visits every file of the store whenever a pod starts.
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
        {{- end }}
      {{- if $shared.cudaIpc }}
      shareProcessNamespace: true
      {{- end }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "attnd.serverLabels" . | nindent 14 }}
      # The preStop sleep, --shutdown-grace, and a margin.
      terminationGracePeriodSeconds: {{ include "attnd.terminationSeconds" . }}
      containers:
        - name: attnd
          {{- include "attnd.container" . | nindent 10 }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with include "attnd.storeEnv" . | trim }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with include "attnd.tracesEnv" . | trim }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          args:
            - --listen=0.0.0.0:50051
            - --admin-listen=0.0.0.0:9464
            - {{ printf "--advertise-address=%s" .Values.advertiseAddress | toYaml }}
            - --device={{ ternary "cpu" "cuda" (empty .Values.gpu.count) }}
            - --cache-drain-time={{ include "attnd.cacheSeconds" . }}s
            - --shutdown-grace={{ include "attnd.drainSeconds" . }}s
            {{- with include "attnd.storeUrl" . }}
            - {{ printf "--store=%s" . | toYaml }}
            {{- end }}
            {{- with dig "store" "s3" "caSecretName" "" .Values.AsMap }}
            {{- $_ := set $secrets "store-ca" (list . "ca.crt") }}
            {{- end }}
            {{- if $shared.enabled }}
            - --region-socket={{ include "attnd.regionFolder" . }}/regions
            - --max-region-bytes={{ $shared.maxBytes }}
            {{- end }}
            {{- if $shared.cudaIpc }}
            - --cuda-ipc
            {{- end }}
            {{- with .Values.tls.secretName }}
            {{- $_ := set $secrets "tls" (list . "tls.crt" "tls.key") }}
            - --tls-cert=/etc/attnd/tls/tls.crt
            - --tls-key=/etc/attnd/tls/tls.key
            {{- end }}
            {{- with .Values.tls.clientCaSecretName }}
            {{- $_ := set $secrets "client-ca" (list . "ca.crt") }}
            - --tls-client-ca=/etc/attnd/client-ca/ca.crt
            {{- end }}
            {{- with .Values.tokens.secretName }}
            {{- $_ := set $secrets "tokens" (list . "tokens") }}
            - --token-file=/etc/attnd/tokens/tokens
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            {{- /* toJson, since Helm would print a million as 1e+06. */}}
            - {{ printf "--%s=%s" $flag (ternary $value (toJson $value) (kindIs "string" $value)) | toYaml }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 9464}
          # The admin port needs no certificate or token, and never waits behind requests.
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # Fails when a device has failed or the gRPC port is stuck. Overload and a drain pass.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep:
                seconds: {{ .Values.shutdown.delaySeconds }}
          resources:
            {{- include "attnd.resources" . | nindent 12 }}
          {{- if or $secrets $shared.enabled $claim }}
          volumeMounts:
            {{- include "attnd.secretMounts" $secrets | indent 12 }}
            {{- if $shared.enabled }}
            - {{ include "attnd.regionMount" . }}
            {{- end }}
            {{- if $claim }}
            - {name: store, mountPath: /var/lib/attnd}
            {{- end }}
          {{- end }}
        {{- if .Values.sidecars }}
        {{- include "attnd.sidecars" . | nindent 8 }}
        {{- end }}
      {{- if or $secrets $shared.enabled $claim .Values.extraVolumes }}
      volumes:
        {{- include "attnd.secretVolumes" $secrets | indent 8 }}
        {{- if $shared.enabled }}
        # Holds only the socket. The regions are memory that no path names.
        - {name: regions, emptyDir: {}}
        {{- end }}
        {{- with $claim }}
        - {name: store, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
