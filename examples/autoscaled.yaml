# Downloads once, must answer a question before it gets traffic, drafts with a smaller model and sleeps when idle.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: assistant
spec:
  model: hf://HuggingFaceTB/SmolLM2-1.7B-Instruct
  quantization: int4
  cache: {claimName: models}
  speculative: {method: Draft, model: "hf://HuggingFaceTB/SmolLM2-135M-Instruct", tokens: 4}
  verification:
    checks:
      - messages: [{role: user, content: "What is the capital of France?"}]
        contains: Paris
  autoscaling: {minReplicas: 0, maxReplicas: 4, targetInFlight: 16, idleSeconds: 300}
