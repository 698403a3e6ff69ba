# With no parallelism given, the inspection picks the fewest GPUs of this size that hold the model.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: llama-70b
spec:
  model: hf://hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4
  accelerator: {memory: 24Gi}
  engine: {maxModelLen: 16384}
  cache: {claimName: models}
