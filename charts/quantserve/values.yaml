image:
  # Where `make images push REGISTRY=...` put quantserve-control, quantserve-cpu and quantserve-cuda.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  # Whole references, each in place of REGISTRY/quantserve-NAME:TAG.
  control: ""
  cpu: ""
  cuda: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. Worker pods look for them in their model's namespace.
  pullSecrets: []

# Serve QuantModels in these namespaces only, with Roles in place of ClusterRoles. Empty: everywhere.
watchNamespaces: []

# Leave the pods' user and group to OpenShift, which assigns them.
openshift: false

networkPolicy:
  enabled: true

operator:
  # With 2, one leads and the other stands by.
  replicas: 1
  # Inspect Jobs that may run at once.
  maxInspections: 4
  # Of each inspect Job, which requests 100m and 512Mi by default. Set limits where a ResourceQuota demands them.
  inspectResources: {}
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []

workers:
  # How long a new replica waits for room before an old one is taken down for it. If Karpenter or Cluster Autoscaler
  # announces a node, it waits up to 15 minutes.
  roomWaitSeconds: 120
  # Merged into every worker, below the model's own podTemplate: the place for a hub mirror, a proxy or a private CA.
  # Inspect pods get it too, without labels and resources. It is trusted, and changing it restarts nothing.
  podTemplate: {}
  # What a QuantModel's podTemplate may ask for, beyond the `restricted` Pod Security level.
  allow:
    hostPath: false
    # Device resources other than the accelerator, IPC_LOCK and network annotations.
    rdma: false
    serviceAccounts: []
    # Anything at all. Whoever may write a QuantModel is then root on the nodes.
    privileged: false
  # A Secret of your own, whose entry `key` replaces the generated one from which workers' keys derive.
  existingKeySecret: ""

gateway:
  replicas: 2
  auth:
    enabled: true
    # A key is made in the cluster for each. Beside its name, each may have:
    #   namespaces: [a, b]        it can use only the models there
    #   maxConcurrent: 8          requests in flight, over all gateway pods and models
    #   tokensPerMinute: 60000    of prompts and answers together
    #   priority: 1               under load, keys with a lower one go first. Default: 0
    keys:
      - name: default
    # A Secret of your own in place of those, with entries named NAME or NAME.NAMESPACE[.NAMESPACE].
    # `keys` then gives only limits and priorities, by name.
    existingSecret: ""
  # How long a request may wait for a sleeping or restarting model, and how many may wait for each.
  holdSeconds: 300
  maxHeldRequests: 1024
  # A stopping pod takes connections for drainDelaySeconds more, then has drainSeconds to finish.
  drainDelaySeconds: 10
  drainSeconds: 300
  # A kubernetes.io/tls Secret, to serve TLS without an Ingress. A renewed certificate needs no restart.
  tlsSecret: ""
  # Any other flag of `quantserve gateway`.
  extraArgs: []
  service:
    type: ClusterIP
    annotations: {}
  # Each is made when it has a host. With other controllers than ingress-nginx, set the like of these annotations.
  ingress:
    http:
      host: ""
      className: ""
      tlsSecret: ""
      annotations:
        nginx.ingress.kubernetes.io/proxy-body-size: 32m
        nginx.ingress.kubernetes.io/proxy-buffering: "off"
        nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    grpc:
      host: ""
      className: ""
      tlsSecret: ""
      annotations:
        nginx.ingress.kubernetes.io/backend-protocol: GRPC
        nginx.ingress.kubernetes.io/proxy-body-size: 32m
        nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  # Gateway API: an HTTPRoute for HTTP and gRPC, made when it has a parent, such as {name: public, namespace: gateways}.
  httpRoute:
    parentRefs: []
    hostnames: []
  # NetworkPolicy peers that may call the gateway. Empty: anyone.
  allowFrom: []
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []

monitoring:
  # A ConfigMap, labelled for Grafana's sidecar.
  dashboard:
    enabled: true
    labels: {grafana_dashboard: "1"}
  # These two need the Prometheus operator's CRDs.
  podMonitors:
    enabled: false
    interval: 15s
  alerts:
    enabled: false
  # For the PodMonitors and the PrometheusRule, such as the label by which your Prometheus selects them.
  labels: {}
  # NetworkPolicy peers that may read the gateway's metrics. Default: any pod.
  allowFrom:
    - namespaceSelector: {}
