description: What the operator last saw.
type: object
properties:
  observedGeneration: {description: The generation of the spec that this status describes., type: integer}
  conditions:
    description: CheckpointValid, Scheduled, Verified, Progressing, and their summary, Ready.
    type: array
    x-kubernetes-list-type: map
    x-kubernetes-list-map-keys: [type]
    items:
      type: object
      required: [type, status, reason, message, lastTransitionTime]
      properties:
        type: {description: The condition's name., type: string}
        status: {description: Whether it holds., type: string, enum: ["True", "False", Unknown]}
        reason: {description: "Why, in a word.", type: string}
        message: {description: "Why, in full.", type: string}
        lastTransitionTime: {description: When status last changed., type: string, format: date-time}
        observedGeneration: {description: The generation of the spec that it describes., type: integer}
  replicas: {description: Replicas that exist and are not draining., type: integer}
  readyReplicas: {description: Replicas that take requests., type: integer}
  desiredReplicas: {description: Replicas that spec.replicas or autoscaling asks for., type: integer}
  selector: {description: "Selects one pod, the leader, of each replica; for autoscalers.", type: string}
  servedNames:
    description: The names that this model holds at the gateway.
    type: array
    items: {type: string}
  format: {description: The commonest weight format., type: string}
  layout: {description: Ranks and pods of one replica., type: string}
  currentRevision: {description: The revision that the spec describes., type: string}
  lastGoodRevision: {description: The latest revision that became ready., type: string}
  revisions:
    description: The current and the last good revision, any other that still has pods, and a few before them.
    type: array
    x-kubernetes-list-type: map
    x-kubernetes-list-map-keys: [name]
    items:
      type: object
      required: [name]
      properties:
        name: {description: A hash of what shapes the pods., type: string}
        state:
          description: Unproven until a replica is ready, then Good; or Failed, and not tried again.
          type: string
          enum: [Unproven, Good, Failed]
        image: {description: The pinned worker image., type: string}
        commits:
          description: The pinned hub commits of model, tokenizer and draft.
          type: object
          additionalProperties: {type: string}
        tensor: {description: Ranks that share each layer., type: integer}
        pipeline: {description: Pipeline stages., type: integer}
        pods: {description: Pods in a replica., type: integer}
        format: {description: The commonest weight format., type: string}
        weightBytes: {description: The weights of the largest rank., type: integer, format: int64}
        warnings: {description: What the inspection warned of., type: string}
        verification:
          description: What its first replica measured.
          type: object
          properties:
            passed: {description: Whether the output was right., type: boolean}
            message: {description: The verdict in full., type: string}
        bitsPerByte: {description: What plain English costs this revision; lower is better., type: string}
        allReduceGbps: {description: The measured all-reduce bandwidth between its ranks., type: string}
        lastFailure:
          description: The latest failure of one of its replicas, until another becomes ready.
          type: object
          properties:
            reason: {description: "Why, in a word.", type: string}
            message: {description: "Why, in full.", type: string}
            group: {description: The replica that failed., type: string}
            time: {description: When., type: string, format: date-time}
            count: {description: Failures in a row., type: integer}
        displacedAt:
          description: When an older replica was taken down to make room for one of this revision.
          type: string
          format: date-time
        oneNode: {description: "Its pods share a node, because one of their claims is ReadWriteOnce.", type: boolean}
        template: {description: "Internal: the part of the spec that shapes its pods.", type: string}
