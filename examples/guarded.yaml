# A new revision must predict your texts within 2% of the serving one, and then serves a tenth of the conversations
# for ten minutes. See docs/rollouts.md. First: kubectl create configmap chat-texts --from-file=FOLDER
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata: {name: guarded}
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: int8
  accelerator: {type: CPU}
  verification:
    maxRegression: "0.02"
    textsFrom: {configMapName: chat-texts}
  rollout:
    canary: {percent: 10, seconds: 600}
