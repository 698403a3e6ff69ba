# Tensor parallelism inside each node, a pipeline between the two: one pod of four GPUs on each.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: llama-70b-fp8
spec:
  model: hf://meta-llama/Llama-3.3-70B-Instruct
  quantization: fp8
  parallelism: {tensor: 4, pipeline: 2}
  accelerator: {perNode: 4, memory: 24Gi}
  engine: {maxModelLen: 16384}
  cache: {claimName: models}
  tokenSecretRef: {name: hf, key: token}
