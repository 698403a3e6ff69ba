# Models outlive an uninstall, so what they depend on does too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "quantserve.fullname" . }}-served-names
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "operator") | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
