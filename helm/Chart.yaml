apiVersion: v2
name: heldout
description: A console for reinforcement learning on language models, and a worker that submits its runs to clusters
type: application
version: 0.1.0
appVersion: 0.1.0
# Earlier versions call a Job finished while its pods still run.
kubeVersion: ">=1.31.0-0"
