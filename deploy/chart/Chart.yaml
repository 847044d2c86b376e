apiVersion: v2
name: ebpf-agent
description: Traces AI agents on every node, and enforces policy in the kernel
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
