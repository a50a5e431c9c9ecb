apiVersion: v2
name: sdcp
description: LLM serving with draft and target models as separate services
type: application
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers, and for the sleep before a router stops.
kubeVersion: ">=1.30.0-0"
