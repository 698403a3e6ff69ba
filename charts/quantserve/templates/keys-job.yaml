{{- /* The chart renders no key. This Job makes those that are missing, before anything that needs them is applied. */}}
{{- define "quantserve.keysPod" -}}
{{- $root := .root -}}
{{- $gateway := $root.Values.gateway -}}
{{- /* It runs where the gateway may. A mesh's sidecar would keep it from ending. */ -}}
{{- $placement := set (omit $gateway "affinity") "affinity" (pick ($gateway.affinity | default dict) "nodeAffinity") -}}
metadata:
  labels: {{ merge (include "quantserve.labels" (list $root "keys") | fromYaml) (dict "sidecar.istio.io/inject" "false") ($gateway.podLabels | default dict) | toJson }}
  annotations: {linkerd.io/inject: disabled}
spec:
  serviceAccountName: {{ .name }}
  restartPolicy: Never
  {{- include "quantserve.podSettings" (list $root $placement) | nindent 2 }}
  containers:
    - name: keys
      image: {{ include "quantserve.image" (list $root "control") }}
      imagePullPolicy: {{ $root.Values.image.pullPolicy }}
      command: [quantserve, keys]
      args: {{ toJson .args }}
      resources: {{ toJson $gateway.resources }}
      securityContext: {{- include "quantserve.containerSecurityContext" $root | nindent 8 }}
{{- end }}

{{- define "quantserve.keysHook" -}}
namespace: {{ .Release.Namespace }}
labels: {{- include "quantserve.labels" (list . "keys") | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- $fullname := include "quantserve.fullname" . }}
{{- $name := printf "%s-keys" $fullname }}
{{- $auth := .Values.gateway.auth }}
{{- $secrets := list }}
{{- $args := list (print "--namespace=" .Release.Namespace) }}
{{- if not .Values.workers.existingKeySecret }}
{{- $secrets = append $secrets (include "quantserve.workerKeySecret" .) }}
{{- $args = append $args (print "--worker-key-secret=" (last $secrets)) }}
{{- end }}
{{- if and $auth.enabled (not $auth.existingSecret) }}
{{- $secrets = append $secrets (include "quantserve.gatewayKeysSecret" .) }}
{{- $args = concat $args (list (print "--client-keys-secret=" (last $secrets)) (printf "--gateway-service=%s-gateway" $fullname)) }}
{{- range $auth.keys }}
{{- $args = append $args (print "--entry=" (prepend (.namespaces | default list) .name | join ".")) }}
{{- end }}
{{- end }}
{{- if $secrets }}
{{- $pod := include "quantserve.keysPod" (dict "root" . "name" $name "args" $args) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  {{- include "quantserve.keysHook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  {{- include "quantserve.keysHook" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $secrets }}, verbs: [get, update]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $fullname }}-gateway], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  {{- include "quantserve.keysHook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# For `kubectl apply`, which knows no hooks and cannot change a Job: other settings give another name, and it goes by itself.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-{{ sha256sum $pod | trunc 8 }}
  {{- include "quantserve.keysHook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  activeDeadlineSeconds: 240  # or a wrong image would keep Argo CD's sync from ever ending
  ttlSecondsAfterFinished: 30
  template: {{- $pod | nindent 4 }}
{{- end }}
