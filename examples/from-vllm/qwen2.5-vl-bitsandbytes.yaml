# Unsloth's mix of 4-bit and unquantized layers, with the tokenizer of another repository.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: qwen2.5-vl-72b
spec:
  model: hf://unsloth/Qwen2.5-VL-72B-Instruct-unsloth-bnb-4bit
  quantization: bitsandbytes
  engine:
    tokenizer: hf://Qwen/Qwen2.5-VL-72B-Instruct
    gpuMemoryUtilization: "0.90"
    maxModelLen: 32768
    maxNumSeqs: 32
    extraArgs: [--max-num-batched-tokens=32768]
