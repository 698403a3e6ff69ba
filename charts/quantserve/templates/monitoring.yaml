{{- $fullname := include "quantserve.fullname" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := include "quantserve.labels" (list . "monitoring") | fromYaml }}
{{- $selected := merge (dict) $monitoring.labels $labels }}
{{- if $monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullname }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) $monitoring.dashboard.labels $labels | toJson }}
data:
  quantserve.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
{{- if $monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $fullname }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $selected }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.podMonitors.enabled }}
{{- range list "gateway" "operator" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $fullname }}-{{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson $selected }}
spec:
  selector:
    matchLabels: {{- include "quantserve.selectorLabels" (list $ .) | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitors.interval }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $fullname }}-workers
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $selected }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" .Values.watchNamespaces) (empty .Values.watchNamespaces) | toJson }}
  selector:
    matchLabels: {quantserve.dev/role: leader}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitoring.podMonitors.interval }}
      relabelings:
        # model=NAME@NAMESPACE, as in the gateway's and the operator's metrics.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_quantserve_dev_model, __meta_kubernetes_namespace]
          separator: "@"
          targetLabel: model
{{- end }}
