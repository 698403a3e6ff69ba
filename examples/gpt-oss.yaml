# gpt-oss-20b on one GPU of 24 GB, such as an L4. Its weights take 13.4 GiB.
apiVersion: quantserve.dev/v1alpha1
kind: QuantModel
metadata:
  name: gpt-oss-20b
spec:
  model: hf://openai/gpt-oss-20b
  parallelism: {tensor: 1}
  accelerator: {memory: 22Gi}
  engine: {maxModelLen: 32768, maxNumSeqs: 16}
  cache: {claimName: models}
