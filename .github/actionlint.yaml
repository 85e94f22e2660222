self-hosted-runner:
  labels: [two-gpus]
