{{- $fullname := include "quantserve.fullname" . }}
{{- $settings := dict
  "namespace" .Release.Namespace
  "watchNamespaces" .Values.watchNamespaces
  "controlImage" (include "quantserve.image" (list . "control"))
  "cpuImage" (include "quantserve.image" (list . "cpu"))
  "cudaImage" (include "quantserve.image" (list . "cuda"))
  "pullPolicy" .Values.image.pullPolicy
  "pullSecrets" .Values.image.pullSecrets
  "podTemplate" .Values.workers.podTemplate
  "allow" .Values.workers.allow
  "networkPolicies" .Values.networkPolicy.enabled
  "maxInspections" .Values.operator.maxInspections
  "inspectResources" .Values.operator.inspectResources
  "namesConfigMap" (printf "%s-served-names" $fullname)
  "lease" (printf "%s-operator" $fullname)
  "openshift" (.Values.openshift | default false)
  "roomWaitSeconds" (dig "roomWaitSeconds" 120 .Values.workers)
  "demandHost" (printf "%s-demand.%s.svc" $fullname .Release.Namespace)
}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullname }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "operator") | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 1 .Values.operator }}
  # Models go on serving while there is no operator, and two releases of it never run together.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "quantserve.selectorLabels" (list . "operator") | nindent 6 }}
  template:
    metadata:
      {{- $labels := include "quantserve.labels" (list . "operator") | fromYaml }}
      labels: {{ merge $labels (.Values.operator.podLabels | default dict) | toJson }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $fullname }}-operator
      {{- include "quantserve.podSettings" (list . .Values.operator) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "quantserve.selectorLabels" (list . "operator") | nindent 14 }}
      volumes:
        - name: worker-key
          secret: {secretName: {{ include "quantserve.workerKeySecret" . }}}
      containers:
        - name: operator
          image: {{ $settings.controlImage }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [quantserve, operator]
          env:
            - name: QUANTSERVE_OPERATOR_SETTINGS
              value: {{ toJson $settings | replace "$" "$$" | quote }}
            - name: QUANTSERVE_WORKER_KEY_FILE
              value: /etc/quantserve/worker-key/key
            - name: QUANTSERVE_POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- range .Values.operator.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: worker-key, mountPath: /etc/quantserve/worker-key, readOnly: true}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          securityContext: {{- include "quantserve.containerSecurityContext" . | nindent 12 }}
---
# Resolves to every gateway pod, draining ones too, so that the autoscaler counts every request.
apiVersion: v1
kind: Service
metadata:
  name: {{ $fullname }}-demand
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "operator") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "quantserve.selectorLabels" (list . "gateway") | nindent 4 }}
  ports:
    - {name: metrics, port: 9090}
