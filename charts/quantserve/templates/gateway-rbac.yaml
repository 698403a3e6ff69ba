{{- define "quantserve.gatewayRules" -}}
- {apiGroups: [quantserve.dev], resources: [quantmodels], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end -}}
{{ include "quantserve.rbac" (list . "gateway" (include "quantserve.gatewayRules" .)) }}
