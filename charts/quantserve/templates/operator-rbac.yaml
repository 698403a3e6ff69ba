{{- define "quantserve.operatorRules" }}
- {apiGroups: [quantserve.dev], resources: [quantmodels], verbs: [get, list, watch]}
- {apiGroups: [quantserve.dev], resources: [quantmodels/status], verbs: [update]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create]}
- {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch]}
{{- if .Values.networkPolicy.enabled }}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch, create, patch]}
{{- end }}
- {apiGroups: [""], resources: [persistentvolumeclaims, configmaps], verbs: [get]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
{{- end }}
{{- define "quantserve.operatorStateRules" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ . }}-served-names], verbs: [get, list, watch, patch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ . }}-operator], verbs: [get, update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end }}
{{- $fullname := include "quantserve.fullname" . }}
{{- $nodes := `- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}` }}
{{- $names := include "quantserve.operatorStateRules" $fullname }}
{{ include "quantserve.rbac" (list . "operator" (include "quantserve.operatorRules" .)) }}
---
{{ include "quantserve.grant" (dict "root" . "component" "operator" "name" "operator-nodes" "namespace" "" "rules" $nodes) }}
---
{{ include "quantserve.grant" (dict "root" . "component" "operator" "name" "operator-names" "namespace" .Release.Namespace "rules" $names) }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Adds QuantModels to Kubernetes' own `{{ $role }}` role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $fullname }}-{{ $role }}
  labels:
    {{- include "quantserve.labels" (list $ "operator") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [quantserve.dev], resources: [quantmodels, quantmodels/scale], verbs: [{{ $verbs }}]}
{{- end }}
