# Meta's own INT4 layout, as the draft of a larger Llama. The QLORA_INT4_EO8 checkpoint goes the same way.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: llama-3.1-8b
spec:
  model: hf://meta-llama/Llama-3.1-8B-Instruct
  speculative: {method: Draft, model: "hf://meta-llama/Llama-3.2-1B-Instruct-SpinQuant_INT4_EO8", tokens: 4}
  engine: {gpuMemoryUtilization: "0.99"}
  tokenSecretRef: {name: hf, key: token}
