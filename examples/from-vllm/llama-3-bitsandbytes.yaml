# --dtype half --load-format bitsandbytes --quantization bitsandbytes
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: llama-3-8b
spec:
  model: hf://meta-llama/Meta-Llama-3-8B-Instruct
  quantization: bitsandbytes  # the same as nf4; int8 gives 8 bits
  engine: {dtype: half}
  tokenSecretRef: {name: hf, key: token}
