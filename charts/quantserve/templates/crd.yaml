# A template, not a file under crds/, so that `helm upgrade` upgrades it. `keep` spares it, and every model, on uninstall.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: quantmodels.quantserve.dev
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: quantserve.dev
  scope: Namespaced
  names: {kind: QuantModel, plural: quantmodels, singular: quantmodel, shortNames: [qm]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
        scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Replicas, type: integer, jsonPath: .status.readyReplicas}
        - {name: Format, type: string, jsonPath: .status.format}
        - {name: Layout, type: string, jsonPath: .status.layout}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Rollout, type: string, jsonPath: '.status.conditions[?(@.type=="Progressing")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Canary, type: integer, jsonPath: .status.canary.percent, priority: 1}
        - {name: Adapters, type: string, jsonPath: .status.readyAdapters, priority: 1}
        - {name: Model, type: string, jsonPath: .spec.model, priority: 1}
        - {name: Revision, type: string, jsonPath: .status.currentRevision, priority: 1}
      schema:
        openAPIV3Schema:
          description: A language model that quantserve checks, places, verifies and serves.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - {rule: size(self.metadata.name) <= 63, message: the name must have at most 63 characters}
            - rule: "!has(self.spec.adapters) || self.spec.adapters.all(a, a.name != self.metadata.name)"
              message: an adapter's name must differ from the model's
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec: {{- .Files.Get "schema/spec.yaml" | trim | nindent 14 }}
            status:
              # Or kstatus would take a model that the operator has yet to see for a finished one.
              default: {observedGeneration: -1}
              {{- .Files.Get "schema/status.yaml" | trim | nindent 14 }}
