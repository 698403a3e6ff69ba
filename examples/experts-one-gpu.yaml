# A mixture of experts on one GPU of 48 GB, such as an L40S. Its weights take 35 GiB.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: qwen3.5-35b-a3b
spec:
  model: hf://Qwen/Qwen3.5-35B-A3B-FP8
  parallelism: {tensor: 1}
  accelerator: {memory: 44Gi}
  engine: {maxModelLen: 32768, maxNumSeqs: 16}
  cache: {claimName: models}
