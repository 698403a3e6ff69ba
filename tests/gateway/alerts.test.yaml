# For `promtool test rules`. Each case has a series that must fire and a near miss that must not.
rule_files: [../../charts/quantserve/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'quantserve_gateway_worker_key_refusals_total{model="locked@a"}', values: 0+240x10}
      - {series: 'quantserve_gateway_worker_key_refusals_total{model="reused-address@a"}', values: 0 0 0 0 0 3x5}
    alert_rule_test:
      - eval_time: 7m
        alertname: QuantModelRefusesGateway
        exp_alerts:
          - exp_labels: {model: locked@a, severity: critical}
            exp_annotations: {summary: "Replicas of locked@a refuse the gateway's worker key."}

  - interval: 1m
    input_series:
      # The reason changes on the way, which must not reset the clock.
      - {series: 'quantserve_model_condition{model="down@a", condition="Ready", reason="Loading"}', values: 0x15 stale}
      - {series: 'quantserve_model_condition{model="down@a", condition="Ready", reason="OutOfMemory"}', values: _x16 0x30}
      - {series: 'quantserve_model_condition{model="off@a", condition="Ready", reason="Stopped"}', values: 0x40}
      - {series: 'quantserve_model_condition{model="asleep@a", condition="Ready", reason="ScaledToZero"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: QuantModelNotReady}
      - eval_time: 31m
        alertname: QuantModelNotReady
        exp_alerts:
          - exp_labels: {model: down@a, severity: warning}
            exp_annotations: {summary: down@a has not been Ready for 30 minutes.}

  - interval: 1m
    input_series:
      - {series: 'quantserve_model_condition{model="bad@a", condition="Verified", reason="VerificationFailed"}', values: 0x20}
      - {series: 'quantserve_model_condition{model="bad@a", condition="Progressing", reason="RolloutFailed"}', values: 0x20}
      - {series: 'quantserve_model_condition{model="new@a", condition="Verified", reason="Pending"}', values: 0x20}
      - {series: 'quantserve_model_condition{model="done@a", condition="Progressing", reason="Complete"}', values: 0x20}
      - {series: 'quantserve_model_condition{model="bad@a", condition="AdaptersReady", reason="AdapterRefused"}', values: 0x20}
      - {series: 'quantserve_model_condition{model="new@a", condition="AdaptersReady", reason="NoReplica"}', values: 0x20}
    alert_rule_test:
      - eval_time: 6m
        alertname: QuantModelAdapterRefused
        exp_alerts:
          - exp_labels: {model: bad@a, severity: warning}
            exp_annotations: {summary: Replicas of bad@a do not take one of its adapters.}
      - eval_time: 2m
        alertname: QuantModelRejected
        exp_alerts:
          - exp_labels: {model: bad@a, severity: warning}
            exp_annotations: {summary: The current revision of bad@a failed verification.}
      - eval_time: 11m
        alertname: QuantModelRolloutStuck
        exp_alerts:
          - exp_labels: {model: bad@a, reason: RolloutFailed, severity: warning}
            exp_annotations: {summary: "The rollout of bad@a is stuck: RolloutFailed."}

  - interval: 1m
    input_series:
      - {series: 'quantserve_group_restarts_total{model="loop@a", reason="RankFailed"}', values: 0x10 1x5 2x5 3x10}
      - {series: 'quantserve_group_restarts_total{model="twice@a", reason="RankFailed"}', values: 0x10 1x5 2x16}
      - {series: 'quantserve_nonfinite_logits_total{model="nan@a"}', values: 0x25 1x10}
      - {series: 'quantserve_nonfinite_logits_total{model="mended@a"}', values: 0 1x35}
    alert_rule_test:
      - eval_time: 30m
        alertname: QuantModelRestarting
        exp_alerts:
          - exp_labels: {model: loop@a, severity: warning}
            exp_annotations: {summary: Replicas of loop@a keep restarting.}
      - eval_time: 30m
        alertname: QuantModelNonFiniteLogits
        exp_alerts:
          - exp_labels: {model: nan@a, severity: warning}
            exp_annotations: {summary: nan@a computed NaN or infinite logits.}

  - interval: 1m
    input_series:
      - {series: 'quantserve_gateway_requests_total{model="sick@a", result="ok"}', values: 0+90x20}
      - {series: 'quantserve_gateway_requests_total{model="sick@a", result="unavailable"}', values: 0+10x20}
      - {series: 'quantserve_gateway_requests_total{model="misused@a", result="invalid"}', values: 0+50x20}
      - {series: 'quantserve_gateway_requests_total{model="misused@a", result="failed"}', values: 0+1x20}
      - {series: 'vllm:num_requests_waiting{model="busy@a", pod="1"}', values: 3x20}
      - {series: 'vllm:num_requests_waiting{model="uneven@a", pod="1"}', values: 3x20}
      - {series: 'vllm:num_requests_waiting{model="uneven@a", pod="2"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{job="another-server"}', values: 3x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: QuantModelFailingRequests
        exp_alerts:
          - exp_labels: {model: sick@a, severity: critical}
            exp_annotations: {summary: 10% of the requests for sick@a fail.}
      - eval_time: 16m
        alertname: QuantModelSaturated
        exp_alerts:
          - exp_labels: {model: busy@a, severity: warning}
            exp_annotations: {summary: Every replica of busy@a has had a queue for 15 minutes.}

  - interval: 1m
    input_series:
      - {series: 'quantserve_gateway_discovery_age_seconds{pod="1"}', values: 20x30}
      - {series: 'quantserve_gateway_discovery_age_seconds{pod="2"}', values: 20x10 80+60x20}
      - {series: quantserve_operator_watch_age_seconds, values: 20x10 stale}
      - {series: 'quantserve_operator_reconciles_total{result="error"}', values: 0 1x9 2+1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: QuantServeGatewayBlind}
      - {eval_time: 10m, alertname: QuantServeOperatorBlind}
      - {eval_time: 20m, alertname: QuantServeOperatorFailing}
      - eval_time: 20m
        alertname: QuantServeGatewayBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "A gateway cannot watch Kubernetes, or no gateway is up."}
      - eval_time: 20m
        alertname: QuantServeOperatorBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The operator cannot watch Kubernetes, or is down."}
      - eval_time: 30m
        alertname: QuantServeOperatorFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The operator's reconciles keep failing.}
