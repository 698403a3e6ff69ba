# A mixture of experts on two nodes of four GPUs of 48 GB. Each node has half of the layers, and each of its
# GPUs 32 whole experts of a layer's 128. The weights take 28.5 GiB on each.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: qwen3-235b-a22b
spec:
  model: hf://Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
  parallelism: {tensor: 4, pipeline: 2, experts: true}
  accelerator: {perNode: 4, memory: 44Gi}
  engine: {maxModelLen: 65536}
  cache: {claimName: models}
