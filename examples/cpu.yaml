# A first model. It needs no GPU.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: chat
spec:
  model: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  quantization: int4
  accelerator: {type: CPU}
