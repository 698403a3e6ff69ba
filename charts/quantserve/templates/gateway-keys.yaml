{{- define "quantserve.gatewayKeysSecret" -}}
{{- .Values.gateway.auth.existingSecret | default (printf "%s-gateway-keys" (include "quantserve.fullname" .)) -}}
{{- end -}}

{{- if and .Values.gateway.auth.enabled (not .Values.gateway.auth.existingSecret) }}
{{- $name := include "quantserve.gatewayKeysSecret" . }}
{{- /* An entry is NAME or NAME.NAMESPACE[.NAMESPACE]. A key stays the same through upgrades, also when its scope changes. */}}
{{- $known := dict }}
{{- range $entry, $key := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- $_ := set $known (splitList "." $entry | first) $key }}
{{- end }}
{{- $data := dict }}
{{- $names := list }}
{{- range .Values.gateway.auth.keys }}
{{- /* An upgrade finds keys by name, so it would give two teams the same one. */}}
{{- if has .name $names }}
{{- fail (printf "gateway.auth.keys has the name %s twice. Give each key its own name." .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- $key := get $known .name | default (printf "qs-%s" (randAlphaNum 40) | b64enc) }}
{{- $_ := set $data (prepend (.namespaces | default list) .name | join ".") $key }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  annotations: {helm.sh/resource-policy: keep}
  labels: {{- include "quantserve.labels" (list . "gateway") | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
