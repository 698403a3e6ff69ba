{{- $name := printf "%s-gateway" (include "quantserve.fullname" .) }}
{{- $route := .Values.gateway.httpRoute | default dict }}
{{- if $route.parentRefs }}
# One route for both protocols, since a Gateway may refuse an HTTPRoute and a GRPCRoute of the same host.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "gateway") | nindent 4 }}
spec:
  # The API server's defaults are written out, or Argo CD would see a difference.
  parentRefs:
    {{- range $route.parentRefs }}
    - {{ merge (dict) . (dict "group" "gateway.networking.k8s.io" "kind" "Gateway") | toJson }}
    {{- end }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  # No timeout: answers take minutes.
  rules:
    {{- range $prefix, $port := dict "/" 8000 "/quantserve.v1.Inference" 8001 }}
    - matches:
        - path: {type: PathPrefix, value: {{ $prefix }}}
      backendRefs:
        - {group: "", kind: Service, name: {{ $name }}, port: {{ $port }}, weight: 1}
      timeouts: {request: 0s}
    {{- end }}
{{- end }}
