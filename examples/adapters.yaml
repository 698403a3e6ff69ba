# Two fine-tunes on one quantized base. Clients ask for `support` or `legal`, and editing the list restarts nothing.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata: {name: tuned}
spec:
  model: hf://Qwen/Qwen2.5-7B-Instruct
  quantization: nf4
  adapters:
    - {name: support, source: "hf://OWNER/support-lora"}
    - {name: legal, source: "hf://OWNER/legal-lora", revision: v2}
