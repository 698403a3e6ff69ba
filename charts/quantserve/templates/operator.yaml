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
  "demandHost" (printf "%s-demand.%s.svc" $fullname .Release.Namespace)
}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullname }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantserve.labels" (list . "operator") | nindent 4 }}
spec:
  # One is enough: models go on serving while there is none.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "quantserve.selectorLabels" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "quantserve.labels" (list . "operator") | nindent 8 }}
    spec:
      serviceAccountName: {{ $fullname }}-operator
      {{- include "quantserve.podSettings" (list . .Values.operator) | nindent 6 }}
      containers:
        - name: operator
          image: {{ $settings.controlImage }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [quantserve, operator]
          env:
            - name: QUANTSERVE_OPERATOR_SETTINGS
              value: {{ toJson $settings | replace "$" "$$" | quote }}
            - name: QUANTSERVE_WORKER_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "quantserve.workerKeySecret" . }}, key: key}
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
