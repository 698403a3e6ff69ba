# Generated from operator/quantserve_operator/{spec,status}.py by `python -m quantserve_operator.crd`.
description: What the operator last saw.
type: object
properties:
  observedGeneration:
    description: The generation of the spec that this status describes.
    type: integer
  restartedAt:
    description: The annotation quantserve.dev/restartedAt that this status describes.
    type: string
  conditions:
    description: CheckpointValid, Scheduled, Verified, Progressing, Ready, and kstatus's Reconciling and Stalled. With those
      features, also RegressionGate and AdaptersReady.
    type: array
    items:
      type: object
      required:
      - reason
      - message
      - type
      - status
      - lastTransitionTime
      - observedGeneration
      properties:
        reason:
          description: Why, in a word.
          type: string
        message:
          description: Why, in full.
          type: string
        type:
          description: The condition's name.
          type: string
        status:
          description: Whether it holds.
          type: string
          enum:
          - 'True'
          - 'False'
          - Unknown
        lastTransitionTime:
          description: When status last changed.
          type: string
          format: date-time
        observedGeneration:
          description: The generation of the spec that it describes.
          type: integer
    x-kubernetes-list-map-keys:
    - type
    x-kubernetes-list-type: map
  replicas:
    description: Replicas that exist and are not draining.
    type: integer
  readyReplicas:
    description: Replicas that take requests.
    type: integer
  desiredReplicas:
    description: Replicas that spec.replicas or autoscaling asks for.
    type: integer
  selector:
    description: Selects one pod, the leader, of each replica; for autoscalers.
    type: string
  servedNames:
    description: The names that this model holds at the gateway.
    type: array
    items:
      type: string
  adapterNames:
    description: The names that its adapters hold at the gateway.
    type: array
    items:
      type: string
  givenUpNames:
    description: Served names that it dropped, and takes back if it claims them again.
    type: array
    items:
      type: string
  namesDroppedAt:
    description: When the spec dropped a served name that no other model claims.
    type: string
    format: date-time
  format:
    description: The commonest weight format.
    type: string
  layout:
    description: Ranks and pods of one replica.
    type: string
  currentRevision:
    description: The revision that the spec describes.
    type: string
  lastGoodRevision:
    description: The latest revision that became Good.
    type: string
  routedRevisions:
    description: The revisions whose replicas the gateway may send requests to.
    type: array
    items:
      type: string
  canary:
    description: The canary, while one runs.
    type: object
    required:
    - revision
    - percent
    - startedAt
    properties:
      revision:
        description: The revision on trial.
        type: string
      percent:
        description: Its share of the conversations.
        type: integer
      startedAt:
        description: Since when it has had a share.
        type: string
        format: date-time
      endsAt:
        description: When it is due for promotion.
        type: string
        format: date-time
      requests:
        description: The requests that the gateways have sent it.
        type: integer
        format: int64
      errors:
        description: Those of them that it failed, even if another replica then answered.
        type: integer
        format: int64
      otherRequests:
        description: The serving revision's requests meanwhile.
        type: integer
        format: int64
      otherErrors:
        description: Its errors.
        type: integer
        format: int64
  readyAdapters:
    description: Adapters that are ready, of those in the spec.
    type: string
  adapters:
    description: How each adapter of the spec stands.
    type: array
    items:
      type: object
      required:
      - id
      - source
      - name
      properties:
        id:
          description: A hash of its source and revision.
          type: string
        source:
          description: As in the spec.
          type: string
        revision:
          description: As in the spec.
          type: string
        version:
          description: The pinned hub commit, or the digest of its files.
          type: string
        name:
          description: The adapter's name.
          type: string
        state:
          description: Pending while no replica is ready. Unsupported if the replicas are of an older release.
          type: string
          enum:
          - Pending
          - Loading
          - Ready
          - Refused
          - Unsupported
        readyReplicas:
          description: Replicas that serve this version of it.
          type: integer
        reason:
          description: Why a replica does not, in a word.
          type: string
        message:
          description: How it stands, in full.
          type: string
        verified:
          description: A replica has verified this version.
          type: boolean
        refusal:
          description: The latest refusal of this version.
          type: object
          required:
          - reason
          - message
          - time
          - replicas
          properties:
            reason:
              description: Why, in a word.
              type: string
            message:
              description: Why, in full.
              type: string
            time:
              description: When.
              type: string
              format: date-time
            replicas:
              description: Those that refused it, as REVISION/GROUP.
              type: array
              items:
                type: string
        previous:
          description: The version that is served until this one has replaced it.
          type: object
          required:
          - id
          - source
          properties:
            id:
              description: A hash of its source and revision.
              type: string
            source:
              description: As in the spec.
              type: string
            revision:
              description: As in the spec.
              type: string
            version:
              description: The pinned hub commit, or the digest of its files.
              type: string
    x-kubernetes-list-map-keys:
    - name
    x-kubernetes-list-type: map
  revisions:
    description: The current and the last good revision, any other that still has pods, and a few before them.
    type: array
    items:
      type: object
      required:
      - name
      - image
      - tensor
      - pipeline
      - pods
      - format
      - weightBytes
      - template
      properties:
        name:
          description: A hash of what shapes the pods.
          type: string
        state:
          description: Unproven until a replica is ready and any gate and canary are passed, then Good; or Failed, and given
            up.
          type: string
          enum:
          - Unproven
          - Good
          - Failed
        image:
          description: The pinned worker image.
          type: string
        command:
          description: The pinned command, so that a later operator gives the image no new flag.
          type: array
          items:
            type: string
        commits:
          description: The pinned hub commits, or digests of an object store's files, of model, tokenizer and draft.
          type: object
          additionalProperties:
            type: string
        tensor:
          description: Ranks that share each layer.
          type: integer
        pipeline:
          description: Pipeline stages.
          type: integer
        pods:
          description: Pods in a replica.
          type: integer
        format:
          description: The commonest weight format.
          type: string
        weightBytes:
          description: The weights of the largest rank.
          type: integer
          format: int64
        cacheBytes:
          description: On CPUs, the KV cache of the largest rank.
          type: integer
          format: int64
        downloadBytes:
          description: The tensors that a replica downloads.
          type: integer
          format: int64
        warnings:
          description: What the inspection warned of.
          type: string
        verification:
          description: What its first replica measured.
          type: object
          required:
          - message
          properties:
            passed:
              description: Whether the output was right; absent if verification was skipped.
              type: boolean
            message:
              description: The verdict in full.
              type: string
        bitsPerByte:
          description: What plain English costs this revision; lower is better.
          type: string
        allReduceGbps:
          description: The measured all-reduce bandwidth between its ranks.
          type: string
        score:
          description: Its latest figure on the regression gate's texts.
          type: object
          required:
          - texts
          - bitsPerByte
          properties:
            texts:
              description: A digest of the texts.
              type: string
            bitsPerByte:
              description: What they cost it; lower is better.
              type: string
        comparison:
          description: The two figures by which the gate judged it.
          type: object
          required:
          - texts
          - bitsPerByte
          - servingRevision
          - servingBitsPerByte
          properties:
            texts:
              description: Which texts both revisions scored.
              type: string
            bitsPerByte:
              description: What they cost this revision.
              type: string
            servingRevision:
              description: The revision that served at the time.
              type: string
            servingBitsPerByte:
              description: What they cost that one.
              type: string
        awaitsBaseline:
          description: It starts once the serving revision has scored the gate's texts.
          type: boolean
        lastFailure:
          description: The latest failure of one of its replicas, until another becomes ready.
          type: object
          required:
          - reason
          - message
          - group
          - time
          - count
          properties:
            reason:
              description: Why, in a word.
              type: string
            message:
              description: Why, in full.
              type: string
            group:
              description: The replica that failed.
              type: string
            time:
              description: When.
              type: string
              format: date-time
            count:
              description: Failures in a row.
              type: integer
            strikes:
              description: Those of them that count against the revision. Outages and lack of room do not.
              type: integer
        displacedAt:
          description: When an older replica was taken down to make room for one of this revision.
          type: string
          format: date-time
        displacedGroup:
          description: That older replica.
          type: string
        oneNode:
          description: Its pods share a node, because one of their claims is ReadWriteOnce.
          type: boolean
        template:
          description: 'Internal: the part of the spec that shapes its pods.'
          type: string
    x-kubernetes-list-map-keys:
    - name
    x-kubernetes-list-type: map
