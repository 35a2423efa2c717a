# Made from deploy/helm/attnd by scripts/generate-manifests.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: attnd
  labels:
    app.kubernetes.io/name: attnd
    app.kubernetes.io/instance: "attnd"
    app.kubernetes.io/component: server
    app.kubernetes.io/version: "0.2.0"
spec:
  maxUnavailable: 1
  # A pod on a broken GPU must not block its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: attnd
      app.kubernetes.io/instance: "attnd"
      app.kubernetes.io/component: server
---
# Headless: its name resolves to every ready pod, for the clients' round robin, and each ready pod
# has a stable name under it. Calls on a cache bypass it, and so reach a pod that has left it.
apiVersion: v1
kind: Service
metadata:
  name: attnd
  labels:
    app.kubernetes.io/name: attnd
    app.kubernetes.io/instance: "attnd"
    app.kubernetes.io/component: server
    app.kubernetes.io/version: "0.2.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: attnd
    app.kubernetes.io/instance: "attnd"
    app.kubernetes.io/component: server
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: admin, port: 9464, targetPort: admin}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: attnd
  labels:
    app.kubernetes.io/name: attnd
    app.kubernetes.io/instance: "attnd"
    app.kubernetes.io/component: server
    app.kubernetes.io/version: "0.2.0"
spec:
  serviceName: attnd
  replicas: 2
  podManagementPolicy: OrderedReady
  selector:
    matchLabels:
      app.kubernetes.io/name: attnd
      app.kubernetes.io/instance: "attnd"
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/component: server
        app.kubernetes.io/instance: attnd
        app.kubernetes.io/name: attnd
    spec:
      automountServiceAccountToken: false
      # A Service named attnd would otherwise put ATTND_* variables among the flags' own.
      enableServiceLinks: false
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: attnd
              app.kubernetes.io/instance: "attnd"
              app.kubernetes.io/component: server
      # The preStop sleep, --shutdown-grace, and a margin.
      terminationGracePeriodSeconds: 400
      containers:
        - name: attnd
          image: "attnd:0.2.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          args:
            - --listen=0.0.0.0:50051
            - --admin-listen=0.0.0.0:9464
            - --advertise-address=$(POD_IP):50051
            - --device=cuda
            - --cache-drain-time=300s
            - --shutdown-grace=325s
            - --log-format=json
            - --max-buffer-bytes=2GiB
            - --max-connection-age=30s
            - --max-message-bytes=64MiB
            - --max-streams=8192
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
                seconds: 70
          resources:
            limits:
              memory: 6200Mi
              nvidia.com/gpu: 1
            requests:
              cpu: 4
              memory: 6200Mi
