# A Prometheus rule file. docs/observability.md says what to do about each alert.
groups:
  - name: quantserve
    rules:
      - alert: QuantModelNotReady
        expr: max by (model) (quantserve_model_condition{condition="Ready", reason!="Stopped"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has not been Ready for 30 minutes."
      - alert: QuantModelRejected
        expr: max by (model) (quantserve_model_condition{condition="Verified", reason="VerificationFailed"}) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The current revision of {{ $labels.model }} failed verification."
      - alert: QuantModelRolloutStuck
        expr: >-
          max by (model, reason)
          (quantserve_model_condition{condition="Progressing", reason=~"RolloutFailed|RolloutBlocked"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.model }} is stuck: {{ $labels.reason }}."
      - alert: QuantModelAdapterRefused
        expr: >-
          max by (model)
          (quantserve_model_condition{condition="AdaptersReady", reason=~"AdapterRefused|ReplicaTooOld"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.model }} do not take one of its adapters."
      - alert: QuantModelRestarting
        expr: sum by (model) (increase(quantserve_group_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.model }} keep restarting."
      - alert: QuantModelFailingRequests
        expr: >-
          sum by (model) (rate(quantserve_gateway_requests_total{result=~"failed|unavailable|overloaded"}[5m]))
          / sum by (model) (rate(quantserve_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
      - alert: QuantModelSaturated
        expr: min by (model) (vllm:num_requests_waiting{model=~".+@.+"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Every replica of {{ $labels.model }} has had a queue for 15 minutes."
      - alert: QuantModelNonFiniteLogits
        expr: sum by (model) (increase(quantserve_nonfinite_logits_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} computed NaN or infinite logits."
      - alert: QuantModelRefusesGateway
        expr: sum by (model) (rate(quantserve_gateway_worker_key_refusals_total[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Replicas of {{ $labels.model }} refuse the gateway's worker key."
      - alert: QuantServeGatewayBlind
        expr: max(quantserve_gateway_discovery_age_seconds) > 120 or absent(quantserve_gateway_discovery_age_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A gateway cannot watch Kubernetes, or no gateway is up."
      - alert: QuantServeOperatorBlind
        expr: max(quantserve_operator_watch_age_seconds) > 120 or absent(quantserve_operator_watch_age_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The operator cannot watch Kubernetes, or is down."
      - alert: QuantServeOperatorFailing
        expr: sum(rate(quantserve_operator_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator's reconciles keep failing."
