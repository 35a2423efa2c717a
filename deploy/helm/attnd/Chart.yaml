apiVersion: v2
name: attnd
description: Exact attention over gRPC
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # The first with preStop's sleep action on by default.
