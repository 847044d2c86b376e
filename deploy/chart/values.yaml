image:
  repository: example.com/ebpf-agent  # where you pushed what deploy/Dockerfile builds
  tag: ""                             # by default, the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The text of policy.yaml. This one refuses nothing, and lists the agents that it finds.
policy: |
  version: 1
# More files for /etc/ebpf-agent, by name: Cedar policies, signatures.
files: {}

# For the daemon, such as EBPF_AGENT_OTLP_ENDPOINT. Each of its options is also a variable.
env: []
# Name a volume ebpf-agent-*, and the node's agents can't read it in the kubelet's directory.
extraVolumes: []
extraVolumeMounts: []

# Reads users' names and homes from the node's /etc/passwd and /etc/group.
nodeUsers: true

# No CPU limit: a throttled daemon would delay containers' starts and the operations that ask.
resources:
  requests: {cpu: 100m, memory: 320Mi}
  limits: {memory: 1Gi}
priorityClassName: system-node-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
podAnnotations: {}
maxUnavailable: 10%

metrics:
  port: 9464         # on the node's address, which the probes use too
  podMonitor: false  # for the Prometheus operator
  dashboard: false   # a ConfigMap for Grafana's sidecar

# `ebpf-agent policy serve`, as a Deployment.
decisionPoint:
  enabled: false
  cedar: ""       # the text of the Cedar policy
  secretName: ""  # a Secret with tls.crt, tls.key, ca.crt and token
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
