# --model PATH
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: qwen1.5-14b
spec:
  model: pvc://models/Qwen1.5-14B-Chat-GPTQ-Int4
