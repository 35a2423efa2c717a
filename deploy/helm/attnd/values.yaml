image:
  repository: attnd
  # Default: the chart's appVersion, with "-cpu" after it when gpu.count is 0.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Not used with autoscaling.
replicaCount: 2

# OrderedReady starts the pods one by one, and an update stops none while another is not ready.
# Parallel starts them together, but an update may stop the only ready one. Kubernetes lets nobody
# change this. Default: the running release's, and OrderedReady for a new one.
podManagementPolicy: ""

gpu:
  # For each pod. 0 computes on the CPU.
  count: 1
  # What the device plugin calls them. The pods tolerate a NoSchedule taint of this name.
  resourceName: nvidia.com/gpu

# Often "nvidia", where that runtime is not the nodes' default.
runtimeClassName: ""

# attnd's flags, without their dashes: see docs/reference/server.md. The chart itself sets the addresses, the
# device, the times of a shutdown, the store, shared memory and the files of TLS and tokens. Give
# sizes in MiB or GiB.
flags:
  # What caches and requests may hold on each device. The defaults are a half and a quarter of a GPU.
  # cache-bytes: 56GiB
  # max-queue-bytes: 16GiB
  # Pinned host memory for the caches that don't fit on their device. It adds to the memory limit.
  # host-cache-bytes: 128GiB
  # Each tenant's quotas: for its caches on one pod, and for its saved contexts.
  # tenant-cache-bytes: 32GiB
  # tenant-saved-bytes: 512GiB
  # A call that takes this long is logged, with its stages.
  # slow-call-time: 1s
  log-format: json
  max-buffer-bytes: 2GiB
  max-message-bytes: 64MiB
  max-streams: 8192
  # Clients look the Service up again when a connection ends, and so find new pods.
  max-connection-age: 30s

# More variables for the server's container, as Kubernetes writes them. For example:
#   - {name: LD_LIBRARY_PATH, value: /opt/driver/lib64}
extraEnv: []

# Where clients call the pod that holds their cache. Unlike a pod's DNS name, its IP address still
# works while it drains, and no resolver has an old copy of it. For clients outside the cluster, name
# a route of yours to each pod, such as $(POD_NAME).attnd.example.com:443.
advertiseAddress: $(POD_IP):50051

# The memory limit follows from the flags and gpu.count. One given here, in Mi or Gi, replaces it
# and must not be lower.
resources:
  requests:
    cpu: 4

# More containers for each server's pod, which reach it at 127.0.0.1:50051. The chart adds what the
# restricted Pod Security level asks of each. Their images, or their runAsUser, must not be root.
sidecars: []
# More volumes, for them.
extraVolumes: []

# Lets the sidecars keep their tensors off the wire, through a socket in /run/attnd.
sharedMemory:
  enabled: false
  # All their regions together.
  maxBytes: 4GiB
  # The container that first touches a page is charged for it. The Python client touches all of its
  # own, so its container needs the room. Turn this off if every client does: the server's limit then
  # leaves maxBytes out.
  countForServer: true
  # The socket's group, which every container of the pod joins. null where the platform assigns one.
  fsGroup: 65532
  # Lets them share GPU memory too, and makes the pod share one process namespace. Only for sidecars
  # that you trust as much as the server.
  cudaIpc: false

# Where all pods keep saved contexts, and hand over their live caches when they stop. Give a volume or
# S3. Without either, saved contexts and caches end with their pod.
store:
  volume:
    # A PersistentVolumeClaim that you have made. For several pods it must be ReadWriteMany.
    claimName: ""
    # The group that may write to it. It replaces sharedMemory.fsGroup. null where the platform
    # assigns one.
    fsGroup: 65532
  s3:
    # s3://BUCKET/PREFIX
    url: ""
    # Holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and maybe AWS_SESSION_TOKEN. A pod reads them
    # when it starts.
    secretName: ""
    # Default: us-east-1.
    region: ""
    # Such as https://s3.example.com:9000. Default: AWS's, for the region.
    endpoint: ""
    # Holds ca.crt, which signs the endpoint's certificate. Default: the public CAs.
    caSecretName: ""
  # The rate at which one pod can write to the store. The chart lengthens shutdown.cacheSeconds, and
  # so the pod's grace period, until full pools can be handed over at this rate.
  writeMiBPerSecond: 200

shutdown:
  # How long a terminating pod still serves, while clients move to the others. It should exceed
  # max-connection-age plus the time that the cluster's DNS answers are cached, usually 30 s.
  delaySeconds: 70
  # How long it then serves the caches that it holds, at most. It should exceed a generation's time.
  # With a store, only clients that can't follow a hand-over need that.
  cacheSeconds: 300
  # How long accepted requests then have to finish.
  graceSeconds: 25

# Secrets are read again when they change, with no restart.
tls:
  # Holds tls.crt and tls.key. Turns on TLS.
  secretName: ""
  # Holds ca.crt, which signs the clients' certificates. Turns on mutual TLS.
  clientCaSecretName: ""
tokens:
  # Holds "tokens", with one bearer token a line. Turns on authentication.
  secretName: ""
test:
  # For `helm test`: holds ca.crt, which signs the server's certificate, and under mutual TLS a
  # client's tls.crt and tls.key. Default: tls.secretName.
  tlsSecretName: ""

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the gRPC port. Default: the release's namespace.
  clients:
    - podSelector: {}
  # Peers that may read the admin port. The kubelet's probes need no entry.
  scrapers: []
  # NetworkPolicy egress rules. Default: none. With store.s3 or traces.endpoint, the default is the
  # ports of DNS and of those endpoints, at any address.
  egress: []

# Exports a span for each call: see docs/reference/traces.md. Other OTEL_ variables go in extraEnv.
traces:
  # A collector of OTLP, such as http://otel-collector.monitoring:4318. Turns on traces.
  endpoint: ""
  # http/protobuf or grpc.
  protocol: http/protobuf
  # A call that names its caller's trace has a span if the caller samples that trace. This share of
  # the other calls, from 0 to 1, gets a trace of its own.
  ratio: 0
  # Holds "headers", such as authorization=Bearer%20TOKEN. A pod reads it when it starts.
  headersSecretName: ""

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  # Those by which your Prometheus selects its ServiceMonitors.
  labels: {}

# Keeps both targets. Needs the custom metrics of deploy/prometheus/adapter-values.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean time that a request waits for a worker.
  targetQueueMilliseconds: 50
  # The mean share of the pods' cache pools that is taken. 0: ignore it. Do that if you use saved
  # contexts, which stay in a pool until their room is needed.
  targetCachePercent: 60
  # Without a store, a pod that is removed takes its caches with it, after shutdown.cacheSeconds.
  scaleDown:
    enabled: true
    # How long fewer pods must have been enough.
    afterSeconds: 1800

nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
