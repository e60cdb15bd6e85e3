image:
  # Where you have pushed the image that scripts/package builds.
  repository: ""
  # By default, the chart's own version.
  tag: ""
  pullSecrets: []

recordings:
  # A directory on each node. It outlasts the chart.
  hostPath: /var/lib/pgmemtrace
  keep: 7d
  # For all the clusters of one node together.
  maxSize: 1GB

guard:
  # Near a pod's memory limit, cancel or terminate the session that is the cause.
  enabled: false
  # Do that to any session that passes this size, such as 2GB.
  limit: ""

metrics:
  # They are served on the pod's address, without authentication.
  enabled: false
  port: 9753
  # These two need the Prometheus Operator, and turn the metrics on.
  podMonitor: false
  rules: false
  # What that Prometheus selects them by.
  labels: {}

# More flags for `pgmemtrace record`, such as --exempt-role=backup.
extraArgs: []

resources:
  requests: { cpu: 20m, memory: 128Mi }
  limits: { memory: 1Gi }

nodeSelector:
  kubernetes.io/os: linux
# Database nodes are often tainted.
tolerations:
  - operator: Exists
priorityClassName: ""
