{{- define "quantserve.fullname" -}}
{{- if contains "quantserve" .Release.Name -}}
{{- .Release.Name | trunc 40 | trimSuffix "-" -}}
{{- else -}}
{{- printf "%s-quantserve" .Release.Name | trunc 40 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{/* (list ROOT COMPONENT) */}}
{{- define "quantserve.selectorLabels" -}}
app.kubernetes.io/name: quantserve
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* (list ROOT COMPONENT) */}}
{{- define "quantserve.labels" -}}
{{ include "quantserve.selectorLabels" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* (list ROOT control|cpu|cuda) */}}
{{- define "quantserve.image" -}}
{{- $image := (first .).Values.image -}}
{{- if get $image (last .) -}}
{{- get $image (last .) -}}
{{- else -}}
{{- $registry := required "Set image.registry to where `make images push REGISTRY=...` put the images." $image.registry -}}
{{- printf "%s/quantserve-%s:%s" (trimSuffix "/" $registry) (last .) (toString ($image.tag | default (first .).Chart.AppVersion)) -}}
{{- end -}}
{{- end -}}

{{- define "quantserve.workerKeySecret" -}}
{{- .Values.workers.existingKeySecret | default (printf "%s-worker-key" (include "quantserve.fullname" .)) -}}
{{- end -}}

{{- define "quantserve.gatewayKeysSecret" -}}
{{- .Values.gateway.auth.existingSecret | default (printf "%s-gateway-keys" (include "quantserve.fullname" .)) -}}
{{- end -}}

{{/* (list ROOT COMPONENT_VALUES): what the operator's and the gateway's pod specs share. */}}
{{- define "quantserve.podSettings" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if not (first .).Values.openshift }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ . }}
{{- end }}
{{- end }}
{{- with (last .).nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with (last .).tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with (last .).affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with (last .).priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end -}}

{{- define "quantserve.containerSecurityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* (list ROOT COMPONENT RULES): a ServiceAccount that holds RULES wherever models are watched. */}}
{{- define "quantserve.rbac" -}}
{{- $root := index . 0 -}}
{{- $component := index . 1 -}}
{{- $rules := index . 2 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "quantserve.fullname" $root }}-{{ $component }}
  namespace: {{ $root.Release.Namespace }}
  labels: {{- include "quantserve.labels" (list $root $component) | nindent 4 }}
{{- range $root.Values.watchNamespaces | default (list "") }}
---
{{ include "quantserve.grant" (dict "root" $root "component" $component "name" $component "namespace" . "rules" $rules) }}
{{- end }}
{{- end -}}

{{/* A role and its binding to a component's ServiceAccount: cluster-wide when the namespace is empty. */}}
{{- define "quantserve.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) -}}
{{- $fullname := include "quantserve.fullname" .root -}}
{{- $metadata := dict "name" (printf "%s-%s" $fullname .name) "labels" (include "quantserve.labels" (list .root .component) | fromYaml) -}}
{{- if .namespace }}{{ $_ := set $metadata "namespace" .namespace }}{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $fullname }}-{{ .component }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end -}}
