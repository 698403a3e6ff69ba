{{- $name := printf "%s-gateway" (include "quantserve.fullname" .) }}
{{- $gateway := .Values.gateway }}
{{- $labels := include "quantserve.labels" (list . "gateway") }}
{{- $selector := include "quantserve.selectorLabels" (list . "gateway") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
  {{- with $gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ ternary "http" "https" (empty $gateway.tlsSecret) }}}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: {{ ternary "kubernetes.io/h2c" "https" (empty $gateway.tlsSecret) }}}
{{- /* One Ingress each, because controllers take the backend's protocol from an annotation. */}}
{{- range $port, $ingress := $gateway.ingress }}
{{- if $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}-{{ $port }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: {{ $port }}}}
{{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
      {{- with $gateway.allowFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 9090}]
      from:
        - podSelector:
            matchLabels: {{- include "quantserve.selectorLabels" (list . "operator") | nindent 14 }}
        {{- range .Values.monitoring.allowFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
