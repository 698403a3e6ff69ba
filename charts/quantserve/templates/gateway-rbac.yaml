{{- define "quantserve.gatewayRules" -}}
- {apiGroups: [quantserve.dev], resources: [quantmodels], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end -}}
{{ include "quantserve.rbac" (list . "gateway" (include "quantserve.gatewayRules" .)) }}
---
{{- $key := printf `- {apiGroups: [""], resources: [secrets], resourceNames: [%q], verbs: [list, watch]}` (include "quantserve.workerKeySecret" .) }}
{{ include "quantserve.grant" (dict "root" . "component" "gateway" "name" "gateway-worker-key" "namespace" .Release.Namespace "rules" $key) }}
