# Generated from operator/quantserve_operator/{spec,status}.py by `python -m quantserve_operator.crd`.
description: What to serve, and how. Only model is required.
type: object
required:
- model
x-kubernetes-validations:
- message: modelRevision applies only to a model from the hub (hf://) or an object store
  rule: '!has(self.modelRevision) || self.model.matches(''^(hf|s3|gs|az)://'')'
- message: an adapter's name must not be among servedNames, which are the base's
  rule: '!has(self.adapters) || !has(self.servedNames) || self.adapters.all(a, !(a.name in self.servedNames))'
- message: a pod would need more GPUs than accelerator.perNode; raise parallelism.pods or leave it out
  rule: '!has(self.parallelism) || !has(self.parallelism.pods) || self.accelerator.type == ''CPU'' || (has(self.parallelism.tensor)
    ? self.parallelism.tensor : 1) * (has(self.parallelism.pipeline) ? self.parallelism.pipeline : 1) <= self.parallelism.pods
    * self.accelerator.perNode'
properties:
  model:
    description: 'The checkpoint: hf://OWNER/NAME, pvc://CLAIM/PATH, file:///PATH inside the container, or s3://BUCKET/PATH,
      gs://BUCKET/PATH or az://CONTAINER/PATH with credentials from podTemplate''s env or a workload identity. A path may
      be a GGUF file. Where there are several GGUFs, add the quantization, as in hf://OWNER/NAME:Q4_K_M.'
    type: string
    maxLength: 1024
    x-kubernetes-validations:
    - message: must be hf://OWNER/NAME, pvc://CLAIM/PATH or file:///PATH, or start with s3://, gs:// or az://
      rule: self.matches('^(hf://\\w[\\w.-]*(/[\\w.-]+)?(:[\\w.+-]+(/[\\w.+-]+)*)?|pvc://[a-z0-9][a-z0-9.-]*(/.*)?|file:///.+|(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/[^?#]*)?)$')
  modelRevision:
    description: The hub's branch, tag or commit. Each revision of this QuantModel pins it to one commit. For an object store,
      the digest that inspect reported.
    type: string
    maxLength: 256
    minLength: 1
  quantization:
    description: int4, int8, nf4, fp4 or fp8 quantizes an unquantized checkpoint while loading. The other values only assert
      what the checkpoint holds. By default it is served as it is stored.
    type: string
    enum:
    - int4
    - int8
    - nf4
    - fp4
    - fp8
    - bitsandbytes
    - awq
    - gptq
    - compressed-tensors
    - modelopt
  parallelism:
    description: How one replica is cut into ranks, tensor x pipeline of them. Without either, it is the smallest layout that
      fits accelerator.memory, or else one rank.
    type: object
    x-kubernetes-validations:
    - message: pods must divide tensor x pipeline, so that each pod holds the same number of ranks
      rule: '!has(self.pods) || self.pods < 1 || ((has(self.tensor) ? self.tensor : 1) * (has(self.pipeline) ? self.pipeline
        : 1)) % self.pods == 0'
    properties:
      tensor:
        description: Ranks that share each layer.
        type: integer
        maximum: 128
        minimum: 1
      pipeline:
        description: Stages that the layers are cut into.
        type: integer
        maximum: 128
        minimum: 1
      experts:
        description: 'For a mixture of experts: true gives each tensor rank whole experts, and false a slice of every expert.
          By default, whichever divides the weights more evenly.'
        type: boolean
      pods:
        description: Pods in a replica; by default the fewest that accelerator.perNode allows.
        type: integer
        minimum: 1
  accelerator:
    description: What each rank computes on.
    type: object
    default: {}
    properties:
      type:
        description: GPU (one for each rank) or CPU.
        type: string
        enum:
        - GPU
        - CPU
        default: GPU
      resourceName:
        description: The extended resource that stands for one GPU.
        type: string
        pattern: ^[a-z0-9.-]+/[A-Za-z0-9._-]+$
        default: nvidia.com/gpu
      perNode:
        description: The most ranks that one node holds.
        type: integer
        maximum: 1024
        minimum: 1
        default: 8
      memory:
        description: The memory of one device, such as 80Gi or 80GB. A model that cannot fit is refused before any GPU is
          claimed.
        type: string
        maxLength: 32
        x-kubernetes-validations:
        - message: must be a size with a unit, such as 80Gi or 80GB
          rule: self.matches('^[0-9]+(\\.[0-9]+)? ?[MGTmgt]i?[Bb]?$')
  engine:
    description: Flags of `quantserve serve`.
    type: object
    properties:
      dtype:
        description: The type of activations.
        type: string
        enum:
        - auto
        - float32
        - bfloat16
        - float16
        - half
      kvCacheDtype:
        description: The type of the KV cache.
        type: string
        enum:
        - auto
        - fp8
        - fp8_e4m3
      maxModelLen:
        description: The most tokens in a prompt and its answer together.
        type: integer
        minimum: 2
      maxNumSeqs:
        description: The most requests in one step.
        type: integer
        minimum: 1
      gpuMemoryUtilization:
        description: The share of each GPU's memory to use, such as 0.9.
        not:
          enum:
          - true
          - false
        x-kubernetes-preserve-unknown-fields: true
        exclusiveMinimum: true
        maximum: 1
        minimum: 0
        pattern: ^(0?\.[0-9]*[1-9][0-9]*|1(\.0*)?)$
      tokenizer:
        description: Where to take the tokenizer from, if not from the model; written like spec.model, or as a hub id.
        type: string
        maxLength: 1024
        pattern: ^((hf://)?\w[\w.-]*(/[\w.-]+)?(:[\w.+-]+(/[\w.+-]+)*)?|pvc://[a-z0-9][a-z0-9.-]*(/.*)?|file:///.+|(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/[^?#]*)?)$
      chatTemplate:
        description: A Jinja chat template, or the path of one inside the container.
        type: string
        maxLength: 65536
      languageModelOnly:
        description: Neither build nor read a vision tower.
        type: boolean
      extraArgs:
        description: Any other flags of `quantserve serve`, but none that the operator sets.
        type: array
        items:
          type: string
          maxLength: 2048
          x-kubernetes-validations:
          - message: the operator sets this flag itself
            rule: '!self.matches(''^--(host|port|grpc.port|api.key|model|served.model.name|device|drain.seconds|ssl.[a-z_-]+)(=|$)'')'
          - message: the operator places the ranks; use spec.parallelism
            rule: '!self.matches(''^(-tp|-pp|-dp|--(tensor|pipeline|data).parallel(.size)?|--ray.address|--distributed.executor.backend)(=|$)'')'
          - message: use spec.modelRevision, spec.engine.tokenizer, spec.speculative or spec.verification instead
            rule: '!self.matches(''^(-sc|--((tokenizer.)?revision|tokenizer|speculative.config|no.verify|verify.warn.only))([=.]|$)'')'
          - message: a file could set any flag; list the flags themselves
            rule: '!self.matches(''^--config(=|$)'')'
        maxItems: 64
  speculative:
    description: Speculative decoding. It changes speed, never output.
    type: object
    required:
    - method
    x-kubernetes-validations:
    - message: method Draft needs a model, and the others take none
      rule: (self.method == 'Draft') == has(self.model)
    properties:
      method:
        description: 'What proposes tokens: a Draft model, the checkpoint''s MTP head, or NGram lookup in the prompt.'
        type: string
        enum:
        - Draft
        - MTP
        - NGram
      model:
        description: The draft model, written like spec.model.
        type: string
        maxLength: 1024
        x-kubernetes-validations:
        - message: must be hf://OWNER/NAME, pvc://CLAIM/PATH or file:///PATH, or start with s3://, gs:// or az://
          rule: self.matches('^(hf://\\w[\\w.-]*(/[\\w.-]+)?(:[\\w.+-]+(/[\\w.+-]+)*)?|pvc://[a-z0-9][a-z0-9.-]*(/.*)?|file:///.+|(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/[^?#]*)?)$')
      tokens:
        description: Tokens proposed in a step.
        type: integer
        maximum: 16
        minimum: 1
  verification:
    description: What a revision must prove before it gets traffic.
    type: object
    properties:
      mode:
        description: Enforce refuses a revision that fails, Warn only reports it, Skip does not look.
        type: string
        enum:
        - Enforce
        - Warn
        - Skip
      maxBitsPerByte:
        description: The most that plain English may cost, such as 2.0.
        not:
          enum:
          - true
          - false
        x-kubernetes-preserve-unknown-fields: true
        minimum: 0
        pattern: ^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$
      maxKL:
        description: The most that the fast path may differ from the reference, such as 0.1.
        not:
          enum:
          - true
          - false
        x-kubernetes-preserve-unknown-fields: true
        minimum: 0
        pattern: ^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$
      checks:
        description: Questions whose greedy answer must contain a given text.
        type: array
        items:
          type: object
          required:
          - contains
          x-kubernetes-validations:
          - message: a check has either a prompt or messages
            rule: has(self.prompt) != has(self.messages)
          properties:
            prompt:
              description: Text to continue.
              type: string
              minLength: 1
            messages:
              description: A conversation to answer.
              type: array
              items:
                type: object
                required:
                - role
                - content
                properties:
                  role:
                    description: 'Who speaks: system, user or assistant.'
                    type: string
                  content:
                    description: What is said.
                    type: string
              minItems: 1
            contains:
              description: What the answer must contain.
              type: string
              minLength: 1
            maxTokens:
              description: The longest answer.
              type: integer
              minimum: 1
        maxItems: 32
      maxRegression:
        description: 'A new revision gets no traffic if its bits per byte exceed the serving revision''s by more than this
          share: 0.05 is 5%. Changing it restarts nothing.'
        not:
          enum:
          - true
          - false
        x-kubernetes-preserve-unknown-fields: true
        maximum: 1
        minimum: 0
        pattern: ^(0(\.[0-9]*)?|\.[0-9]+|1(\.0*)?)$
      textsFrom:
        description: The texts for maxRegression; by default a built-in English text.
        type: object
        required:
        - configMapName
        properties:
          configMapName:
            description: A ConfigMap in this namespace. Each of its entries is a text.
            type: string
            maxLength: 253
            pattern: ^[a-z0-9][a-z0-9.-]*$
  cache:
    description: Download the checkpoint once, into a volume that every pod shares.
    type: object
    required:
    - claimName
    properties:
      claimName:
        description: A PersistentVolumeClaim in this namespace; ReadWriteMany if pods are on several nodes.
        type: string
        pattern: ^[a-z0-9][a-z0-9.-]*$
  tokenSecretRef:
    description: The Secret that holds a hub token, for gated and private models.
    type: object
    required:
    - name
    properties:
      name:
        description: The Secret's name.
        type: string
        minLength: 1
      key:
        description: The entry that holds the token.
        type: string
        default: token
  podTemplate:
    description: A pod template, merged into worker pods. It grants no privileges, host mounts or ServiceAccount unless the
      chart's workers.allow does.
    type: object
    properties:
      metadata:
        description: Labels and annotations for the pods.
        type: object
        properties:
          labels:
            description: Added labels.
            type: object
            additionalProperties:
              type: string
          annotations:
            description: Added annotations.
            type: object
            additionalProperties:
              type: string
      spec:
        description: Fields of a pod's spec, such as tolerations, nodeSelector, volumes and imagePullSecrets.
        type: object
        x-kubernetes-preserve-unknown-fields: true
        properties:
          containers:
            description: 'One entry, merged into the worker container: image, resources, env, volumeMounts.'
            type: array
            items:
              type: object
              x-kubernetes-preserve-unknown-fields: true
            maxItems: 1
          initContainers:
            description: Init containers and sidecars.
            type: array
            items:
              type: object
              x-kubernetes-preserve-unknown-fields: true
          volumes:
            description: Added volumes.
            type: array
            items:
              type: object
              x-kubernetes-preserve-unknown-fields: true
  adapters:
    description: LoRA adapters to serve on this model. Changing them restarts nothing.
    type: array
    items:
      type: object
      required:
      - name
      - source
      x-kubernetes-validations:
      - message: revision applies only to an adapter from the hub (hf://) or an object store
        rule: '!has(self.revision) || self.source.matches(''^(hf|s3|gs|az)://'')'
      properties:
        name:
          description: The model name that clients ask for.
          type: string
          maxLength: 128
          x-kubernetes-validations:
          - message: 'a served name holds letters, digits and . _ : / - and begins with a letter or digit'
            rule: self.matches('^[A-Za-z0-9][A-Za-z0-9._:/-]*$')
        source:
          description: What PEFT saved, written like spec.model.
          type: string
          maxLength: 512
          x-kubernetes-validations:
          - message: must be hf://OWNER/NAME, pvc://CLAIM/PATH or file:///PATH, or start with s3://, gs:// or az://
            rule: self.matches('^(hf://\\w[\\w.-]*(/[\\w.-]+)?(:[\\w.+-]+(/[\\w.+-]+)*)?|pvc://[a-z0-9][a-z0-9.-]*(/.*)?|file:///.+|(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/[^?#]*)?)$')
        revision:
          description: The hub's branch, tag or commit, or a store's digest. It is pinned when the adapter is first loaded.
          type: string
          maxLength: 128
          minLength: 1
    maxItems: 256
    x-kubernetes-list-map-keys:
    - name
    x-kubernetes-list-type: map
  servedNames:
    description: The names that clients ask for; by default metadata.name. NAME@NAMESPACE always works too.
    type: array
    items:
      type: string
      maxLength: 200
      x-kubernetes-validations:
      - message: 'a served name holds letters, digits and . _ : / - and begins with a letter or digit'
        rule: self.matches('^[A-Za-z0-9][A-Za-z0-9._:/-]*$')
    maxItems: 16
    x-kubernetes-list-type: set
  replicas:
    description: Copies of the model, each a group of pods. 0 stops it. Ignored when autoscaling is set.
    type: integer
    maximum: 1000
    minimum: 0
    default: 1
  rollout:
    description: How replicas are replaced.
    type: object
    properties:
      allowDowntime:
        description: Permit taking the only replica down, for a rollout on a full cluster or for an eviction.
        type: boolean
      drainSeconds:
        description: How long a retiring replica may take to finish its requests.
        type: integer
        minimum: 0
      progressDeadlineSeconds:
        description: How long a new revision may load before it is given up. Waiting for room does not count.
        type: integer
        minimum: 1
      canary:
        description: Try a new revision on a share of the traffic, and roll it back on errors or a failed replica.
        type: object
        required:
        - percent
        properties:
          percent:
            description: The share of conversations that a new revision gets.
            type: integer
            maximum: 99
            minimum: 1
          seconds:
            description: How long it gets them before it is promoted. Without this, until canary is removed.
            type: integer
            maximum: 100000000
            minimum: 1
  autoscaling:
    description: Scale on requests in flight. When set, spec.replicas is neither read nor written.
    type: object
    required:
    - maxReplicas
    x-kubernetes-validations:
    - message: minReplicas must not exceed maxReplicas
      rule: self.minReplicas <= self.maxReplicas
    properties:
      minReplicas:
        description: The fewest replicas. With 0 an idle model sleeps.
        type: integer
        minimum: 0
        default: 1
      maxReplicas:
        description: The most replicas.
        type: integer
        maximum: 1000
        minimum: 1
      targetInFlight:
        description: Requests in flight for each replica.
        type: integer
        minimum: 1
        default: 16
      idleSeconds:
        description: How long a replica must have been unneeded before it goes.
        type: integer
        minimum: 1
        default: 300
