apiVersion: v2
name: shunter
description: A daemon that owns a node's GPUs and runs compiled models for many clients
version: 0.1.0
appVersion: 0.1.0
# The preStop hook that sleeps came with 1.30.
kubeVersion: ">=1.30.0-0"
