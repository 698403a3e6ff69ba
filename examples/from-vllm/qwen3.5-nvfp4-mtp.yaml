# NVFP4 with its MTP head and without its vision tower: on two GPUs, then on one.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: qwen3.5-27b
spec:
  model: pvc://models/Qwen3.5-27B-NVFP4-MTP
  quantization: modelopt
  parallelism: {tensor: 2}
  engine: {gpuMemoryUtilization: "0.85", maxModelLen: 8192, languageModelOnly: true}
  speculative: {method: MTP, tokens: 1}
---
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: qwen3.5-27b-one-gpu
spec:
  model: pvc://models/Qwen3.5-27B-NVFP4-MTP
  quantization: modelopt
  engine:
    kvCacheDtype: fp8_e4m3
    maxModelLen: 8192
    maxNumSeqs: 1
    languageModelOnly: true
    extraArgs: [--reasoning-parser=qwen3, --enable-auto-tool-choice, --tool-call-parser=qwen3_coder]
  speculative: {method: MTP, tokens: 1}
