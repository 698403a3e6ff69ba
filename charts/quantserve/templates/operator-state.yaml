# Models outlive an uninstall, so what they depend on does too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "quantserve.fullname" . }}-served-names
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "operator") | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
{{- if not .Values.workers.existingKeySecret }}
{{- $name := include "quantserve.workerKeySecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "operator") | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
data:
  key: {{ dig "data" "key" (randAlphaNum 48 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- end }}
