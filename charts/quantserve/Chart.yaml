apiVersion: v2
name: quantserve
description: Serve quantized language models, verified before they get traffic.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
