# See docs/reference/kubernetes.md.

# Built from the Dockerfile's targets `web` and `worker`, and pushed to your registry.
images:
  web: ""
  worker: ""
  pullSecrets: []

# Where people open the console, such as https://heldout.example.org.
publicUrl: ""

# A Secret with DATABASE_URL, REDIS_URL and HELDOUT_SECRET_KEY, and any other setting that is secret.
existingSecret: ""

# Any other settings, for the console and its workers.
env: {}

storage:
  # A ReadWriteMany claim. Leave it empty if the settings name a bucket.
  existingClaim: ""
  # NAME or NAME/PREFIX. Its endpoint goes in `env`, and its keys in the Secret.
  bucket: ""

web:
  address: 0.0.0.0
  port: 8000
  resources:
    requests: { cpu: 1, memory: 1Gi }

worker:
  replicas: 1
  # For runs that name no cluster, which run inside the worker's pod.
  pricePerHour: "0.10"
  # Holds those runs' spools and files.
  dataSize: 50Gi
  storageClass: null
  resources:
    requests: { cpu: 1, memory: 2Gi }

# As in a clusters file. `scheduler`, `kubeconfig`, `console_url` and `folder` are filled in, and the worker gets a Role
# in each `namespace`.
clusters: {}
#  h100:
#    namespace: training
#    image: registry.example.org/heldout-gpu-worker:0.1.0
#    volume_claim: heldout-runs
#    gpu_type: NVIDIA-H100-80GB-HBM3
#    gpus_per_node: 8
#    max_nodes: 4
#    price_per_gpu_hour: "2.50"

# Job pods reach their own run's pods, the web pod, DNS and public addresses. It takes a CNI that enforces policies.
networkPolicy:
  enabled: true
  # Public ranges to close too, such as those of a hosted Postgres or Redis, or of pods and nodes.
  closed: []
  # More egress rules, such as for a package mirror or a proxy at a private address.
  extraEgress: []

# Where the worker's pod reaches the API server.
apiServer: https://kubernetes.default.svc

ingress:
  enabled: false
  className: null
  # Uploads and outputs are large, so lift the controller's limit on a request's size here.
  annotations: {}
  tlsSecret: null

nodeSelector: {}
tolerations: []
