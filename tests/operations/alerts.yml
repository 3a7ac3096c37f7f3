rule_files: [../../scripts/packaging/alerts.yml]
tests:
  - name: a failover is quiet, and the loss of both servers is not
    interval: 1m
    input_series:
      - { series: 'heirlock_active{job="heirlock",instance="a"}', values: 1 1 0 0 0 0 0 }
      - { series: 'heirlock_active{job="heirlock",instance="b"}', values: 0 0 1 1 0 0 0 }
    alert_rule_test:
      - { eval_time: 3m, alertname: HeirlockNoActiveServer, exp_alerts: [] }
      - eval_time: 6m
        alertname: HeirlockNoActiveServer
        exp_alerts:
          - exp_labels: { severity: critical, job: heirlock }
            exp_annotations: { summary: No server is granting locks. }
  - name: marks alarm only if the heir does not clear them
    interval: 1m
    input_series:
      - { series: 'heirlock_marks{shard="0"}', values: 0 900 0 2+0x8 }
      - { series: 'heirlock_marks{shard="1"}', values: 0 800 0 1+0x8 }
    alert_rule_test:
      - { eval_time: 6m, alertname: HeirlockUnrecoveredLocks, exp_alerts: [] }
      - eval_time: 9m
        alertname: HeirlockUnrecoveredLocks
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Storage may lack a failed node's writes on 3 locks." }
  - name: a standby may restart, but not stay out of step, where one is meant to be in step
    interval: 1m
    input_series:
      - { series: 'heirlock_replicate{instance="a"}', values: 1+0x8 }
      - { series: 'heirlock_standby_in_step{instance="a"}', values: 1 0 0 1 0 0 0 0 1 }
      - { series: 'heirlock_replicate{instance="b"}', values: 0+0x8 }
      - { series: 'heirlock_standby_in_step{instance="b"}', values: 0+0x8 }
    alert_rule_test:
      - { eval_time: 2m, alertname: HeirlockNoStandbyInStep, exp_alerts: [] }
      - eval_time: 7m
        alertname: HeirlockNoStandbyInStep
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "If the active server died now, its successor would have a grace." }
      - { eval_time: 8m, alertname: HeirlockNoStandbyInStep, exp_alerts: [] }
  - name: a standby warns before its copy is too large to use
    interval: 1m
    input_series:
      - { series: 'heirlock_replica_bytes{instance="b"}', values: 80 80 95 95 95 }
      - { series: 'heirlock_replica_limit_bytes{instance="b"}', values: 100+0x4 }
    alert_rule_test:
      - { eval_time: 1m, alertname: HeirlockStandbyShortOfMemory, exp_alerts: [] }
      - eval_time: 4m
        alertname: HeirlockStandbyShortOfMemory
        exp_alerts:
          - exp_labels: { severity: warning, instance: b }
            exp_annotations: { summary: The table is near or past the size that b can take over with no grace. }
  - name: a request is stuck on a shard that grants others, and a queue that moves is not
    interval: 1m
    input_series:
      - { series: 'heirlock_oldest_wait_seconds{shard="0"}', values: 0+60x20 }
      - { series: 'heirlock_oldest_wait_seconds{shard="1"}', values: 20+0x20 }
      - { series: 'heirlock_grants_total{shard="0"}', values: 0+1200x20 }
    alert_rule_test:
      - { eval_time: 4m, alertname: HeirlockRequestsStuck, exp_alerts: [] }
      - eval_time: 6m
        alertname: HeirlockRequestsStuck
        exp_alerts:
          - exp_labels: { severity: warning, shard: "0" }
            exp_annotations: { summary: A request on shard 0 has waited for over five minutes. }
  - name: a cycle of waits alarms only if it stays
    interval: 1m
    input_series:
      - { series: 'heirlock_wait_cycles{instance="a"}', values: 0 1 1 0 2 1 1 1 0 }
    alert_rule_test:
      - { eval_time: 2m, alertname: HeirlockWaitCycle, exp_alerts: [] }
      - eval_time: 7m
        alertname: HeirlockWaitCycle
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Sessions are waiting for each other, which may be a deadlock." }
      - { eval_time: 8m, alertname: HeirlockWaitCycle, exp_alerts: [] }
  - name: etcd's filling is one alert to a cluster, and none without etcd
    interval: 1m
    input_series:
      - { series: 'heirlock_etcd_bytes{job="one",instance="a"}', values: 40 60+0x9 }
      - { series: 'heirlock_etcd_bytes{job="one",instance="b"}', values: 40 60+0x9 }
      - { series: 'heirlock_etcd_quota_bytes{job="one",instance="a"}', values: 100+0x10 }
      - { series: 'heirlock_etcd_quota_bytes{job="one",instance="b"}', values: 100+0x10 }
      - { series: 'heirlock_etcd_bytes{job="file"}', values: 0+0x10 }
      - { series: 'heirlock_etcd_quota_bytes{job="file"}', values: 0+0x10 }
    alert_rule_test:
      - eval_time: 8m
        alertname: HeirlockEtcdFilling
        exp_alerts:
          - exp_labels: { severity: warning, job: one }
            exp_annotations: { summary: "etcd is at 60% of its quota, where nobody can join or take over." }
  - name: a standby's trouble is told once
    interval: 1m
    input_series:
      - { series: 'heirlock_standby_unready{instance="a"}', values: 1+0x3 }
      - { series: 'heirlock_etcd_unusable{instance="a"}', values: 1+0x3 }
      - { series: 'heirlock_standby_unready{instance="b"}', values: 1+0x3 }
      - { series: 'heirlock_etcd_unusable{instance="b"}', values: 0+0x3 }
    alert_rule_test:
      - eval_time: 3m
        alertname: HeirlockStandbyNotReady
        exp_alerts:
          - exp_labels: { severity: warning, instance: b }
            exp_annotations: { summary: b would shut the clients out if it took over. }
  - name: a named space has alerts of its own, and its move is quiet
    interval: 1m
    input_series:
      - { series: 'heirlock_active{job="heirlock",instance="a"}', values: 1+0x6 }
      - { series: 'heirlock_space_active{job="heirlock",instance="a",space="blue"}', values: 1 1 0 0 0 0 0 }
      - { series: 'heirlock_space_active{job="heirlock",instance="b",space="blue"}', values: 0 0 1 1 0 0 0 }
      - { series: 'heirlock_oldest_wait_seconds{shard="0"}', values: 0+0x6 }
      - { series: 'heirlock_space_oldest_wait_seconds{space="red"}', values: 0+60x6 }
    alert_rule_test:
      - { eval_time: 3m, alertname: HeirlockNoActiveServer, exp_alerts: [] }
      - eval_time: 6m
        alertname: HeirlockNoActiveServer
        exp_alerts:
          - exp_labels: { severity: critical, job: heirlock, space: blue }
            exp_annotations: { summary: No server is granting locks in the space blue. }
      - eval_time: 6m
        alertname: HeirlockRequestsStuck
        exp_alerts:
          - exp_labels: { severity: warning, space: red }
            exp_annotations: { summary: A request in the space red has waited for over five minutes. }
