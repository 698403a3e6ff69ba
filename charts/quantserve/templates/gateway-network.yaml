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
  # In Istio's ambient mode all traffic arrives on 15008, and from there reaches any port.
  ingress:
    - ports: [{port: 8000}, {port: 8001}, {port: 15008}]
      {{- with $gateway.allowFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 9090}, {port: 15008}]
      from:
        {{- range list "operator" "gateway" }}
        - podSelector:
            matchLabels: {{- include "quantserve.selectorLabels" (list $ .) | nindent 14 }}
        {{- end }}
    - ports: [{port: 9090}]
      from:
        # In that mode the kubelet's probes come from these addresses.
        - ipBlock: {cidr: 169.254.7.127/32}
        - ipBlock: {cidr: "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128"}
        {{- range .Values.monitoring.allowFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
