apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: keelson
  namespace: keelson-system
spec:
  groups:
  - name: keelson
    rules:
    - alert: KeelsonNoLeader
      # Only the reboot controller serves keelson_turns, and the alerts below go blind without it.
      # It is not missed where surge is installed alone: there, neither it nor an agent is a target.
      expr: >-
        max by (job) (keelson_leader) == 0 or (absent(keelson_turns) unless on ()
        (keelson_surge_webhook_reachable unless on () up{job=~"keelson-(reboot|agent)"}))
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "A controller of Keelson has no leader. Run `keelson doctor`."
    - alert: KeelsonPolicyHalted
      expr: max by (policy) (keelson_policy_halted) == 1
      for: 1m
      labels: {severity: warning}
      annotations:
        summary: "Policy {{ $labels.policy }} has halted after a failed turn. `keelson status` says why."
    - alert: KeelsonPolicyStalled
      expr: max by (policy) (keelson_policy_stalled) == 1
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "Policy {{ $labels.policy }} has a fault, and holds its nodes. `keelson status` names the field."
    - alert: KeelsonUpgradeStalled
      expr: max by (upgrade) (keelson_upgrade_stalled) == 1
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "NodeUpgrade {{ $labels.upgrade }} has a fault, or has failed on a node. Run `keelson why nodeupgrade/{{ $labels.upgrade }}`."
    - alert: KeelsonMachineOff
      expr: max(keelson_machines_off) > 0
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: "{{ $value }} machines were switched off for a repair, and are not on again. Run `keelson doctor`."
    - alert: KeelsonTooManyUnhealthy
      expr: max by (policy) (keelson_nodes_unhealthy) > max by (policy) (keelson_nodes_unhealthy_limit)
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: "Policy {{ $labels.policy }} repairs nothing, because too many of its nodes are unhealthy. `keelson status` lists them."
    - alert: KeelsonRepairsExhausted
      expr: max(keelson_nodes_repairs_exhausted) > 0
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} faulty nodes stay cordoned for a person. `keelson status` says why."
    - alert: KeelsonNodePowerNotReady
      expr: max(keelson_node_powers_not_ready) > 0
      for: 30m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} machines could not be power-cycled if they died. See `kubectl get nodepowers`."
    - alert: KeelsonRebootOverdue
      expr: max(keelson_reboot_oldest_wait_seconds) > 8 * 24 * 3600
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "A node has waited over eight days for its reboot. `keelson status` says what blocks it."
    - alert: KeelsonAgentsSilent
      expr: max(keelson_nodes_need_unknown) > 0
      for: 1h
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} nodes cannot tell whether they need a reboot. Run `keelson doctor`."
    - alert: KeelsonCallsFailing
      expr: sum by (job) (rate(keelson_reconcile_errors_total[10m])) > 0.05
      for: 30m
      labels: {severity: warning}
      annotations:
        summary: "Calls of {{ $labels.job }} to the API server keep failing. Its log says why."
    - alert: KeelsonBundlesStalled
      expr: max(keelson_bundles{condition="Stalled"}) > 0
      for: 30m
      labels: {severity: info}
      annotations:
        summary: "{{ $value }} Bundles are stalled. See `kubectl get bundles -A`."
    - alert: KeelsonLoadBalancersWaiting
      expr: max(keelson_load_balancers{state="waiting"}) > 0
      for: 30m
      labels: {severity: warning}
      annotations:
        summary: "{{ $value }} Services wait for a load balancer. Their Events say why."
    - alert: KeelsonAdmissionStepFailing
      expr: sum by (step) (rate(keelson_admission_steps_total{outcome="failed"}[5m])) > 0
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "Admission step {{ $labels.step }} keeps failing. Its Events say why."
    - alert: KeelsonSurgeWebhookUnreachable
      # A standby does not probe, and reports 0.
      expr: max(keelson_surge_webhook_reachable) == 0 and on () (keelson_surge_webhook_reachable and keelson_leader == 1)
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "The API server cannot reach the surge webhook, so drains evict without a surge. Run `keelson doctor`."
    - alert: KeelsonSurgesAborted
      expr: sum(increase(keelson_surges_total{outcome="aborted"}[1h])) > 0
      labels: {severity: warning}
      annotations:
        summary: "A surge was given up in the last hour, so a drain may take a workload down. See `kubectl get events -A --field-selector reason=SurgeAborted`."
