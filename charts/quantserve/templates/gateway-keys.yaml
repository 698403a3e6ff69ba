{{- if .Values.gateway.auth.enabled }}
{{- $limits := dict }}
{{- $names := list }}
{{- range .Values.gateway.auth.keys }}
{{- /* An upgrade finds keys by name, so it would give two teams the same one. */}}
{{- if has .name $names }}
{{- fail (printf "gateway.auth.keys has the name %s twice. Give each key its own name." .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- $own := pick . "maxConcurrent" "tokensPerMinute" "priority" }}
{{- if $own }}{{ $_ := set $limits .name $own }}{{ end }}
{{- end }}
# Mounted, so that a change restarts nothing.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "quantserve.fullname" . }}-gateway-limits
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "gateway") | nindent 4 }}
data:
  limits.json: {{ toJson $limits | quote }}
{{- end }}
