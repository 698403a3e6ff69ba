{{- $name := printf "%s-gateway" (include "quantserve.fullname" .) }}
{{- $gateway := .Values.gateway }}
{{- $labels := include "quantserve.labels" (list . "gateway") }}
{{- $selector := include "quantserve.selectorLabels" (list . "gateway") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (fromYaml $labels) ($gateway.podLabels | default dict) | toJson }}
      {{- with $gateway.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "quantserve.podSettings" (list . $gateway) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $gateway.drainDelaySeconds $gateway.drainSeconds 10 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: gateway
          image: {{ include "quantserve.image" (list . "control") }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [quantserve, gateway]
          args:
            - "--host=::"
            - --worker-key-secret={{ .Release.Namespace }}/{{ include "quantserve.workerKeySecret" . }}
            - --hold-seconds={{ int $gateway.holdSeconds }}
            - --max-held-requests={{ int $gateway.maxHeldRequests }}
            - --drain-delay-seconds={{ int $gateway.drainDelaySeconds }}
            - --drain-seconds={{ int $gateway.drainSeconds }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if $gateway.auth.enabled }}
            - --api-keys-dir=/etc/quantserve/keys
            - --key-limits-file=/etc/quantserve/limits/limits.json
            - --peer={{ include "quantserve.fullname" . }}-demand.{{ .Release.Namespace }}.svc:9090
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - --ssl-certfile=/etc/quantserve/tls/tls.crt
            - --ssl-keyfile=/etc/quantserve/tls/tls.key
            {{- end }}
            {{- range $gateway.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $gateway.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /internal/demand, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $gateway.resources }}
          securityContext: {{- include "quantserve.containerSecurityContext" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $gateway.auth.enabled }}
            - {name: keys, mountPath: /etc/quantserve/keys, readOnly: true}
            - {name: limits, mountPath: /etc/quantserve/limits, readOnly: true}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /etc/quantserve/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $gateway.auth.enabled }}
        - name: keys
          secret: {secretName: {{ include "quantserve.gatewayKeysSecret" . | quote }}}
        - name: limits
          configMap: {name: {{ $name }}-limits}
        {{- end }}
        {{- with $gateway.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
