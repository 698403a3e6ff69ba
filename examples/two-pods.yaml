# One replica cut across two pods. Write pipeline: 2 in place of tensor: 2 to cut it by layers.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: chat-two-pods
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: int4
  accelerator: {type: CPU}
  parallelism: {tensor: 2, pods: 2}
