# Prometheus alert rules for servers that are scraped as the job "heirlock".
# docs/operations.md says what to do about each. One about a named space has the label "space".
groups:
  - name: heirlock
    rules:
      - alert: HeirlockNoActiveServer
        expr: >-
          (sum by (job) (heirlock_active) == 0) or absent(heirlock_active)
          or sum by (job, space) (heirlock_space_active) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No server is granting locks{{ with $labels.space }} in the space {{ . }}{{ end }}."
      - alert: HeirlockServerDown
        expr: up{job="heirlock"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer its scrapes."
      - alert: HeirlockStandbyCutOff
        expr: heirlock_etcd_unusable == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use etcd, so it could not take over."
      - alert: HeirlockStandbyNotReady
        expr: heirlock_standby_unready == 1 unless heirlock_etcd_unusable == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} would shut the clients out if it took over."
      - alert: HeirlockEtcdFilling
        expr: max by (job) (heirlock_etcd_bytes / (heirlock_etcd_quota_bytes > 0)) > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "etcd is at {{ $value | humanizePercentage }} of its quota, where nobody can join or take over."
      - alert: HeirlockRdmaListenerDown
        expr: heirlock_rdma_listener_down == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No RDMA device on {{ $labels.instance }} has the address that it is to listen on."
      - alert: HeirlockNoStandbyInStep
        expr: >-
          heirlock_replicate == 1 and heirlock_standby_in_step == 0
          or heirlock_space_replicate == 1 and heirlock_space_standby_in_step == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "If the active server died now, its successor would have a grace."
      - alert: HeirlockStandbyShortOfMemory
        expr: heirlock_replica_bytes > 0.9 * heirlock_replica_limit_bytes
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The table is near or past the size that {{ $labels.instance }} can take over with no grace."
      - alert: HeirlockRecordStuck
        expr: heirlock_record_lag_seconds > 5 or heirlock_space_record_lag_seconds > 5
        labels: { severity: critical }
        annotations:
          summary: "The record is not being written, so no failed node's locks are handed on."
      - alert: HeirlockKnowledgeLost
        expr: heirlock_knowledge_lost > 0 or heirlock_space_knowledge_lost > 0
        labels: { severity: critical }
        annotations:
          summary: "Storage may lack a failed node's writes, on locks that the server cannot name."
      - alert: HeirlockUnrecoveredLocks
        expr: sum without (shard) (heirlock_marks) > 0 or heirlock_space_marks > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Storage may lack a failed node's writes on {{ $value }} locks."
      - alert: HeirlockRecoveryStuck
        expr: heirlock_recoveries_open > 0 or heirlock_space_recoveries_open > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Requests are waiting for a backup."
      - alert: HeirlockBackupAbsent
        expr: heirlock_sessions_backup_absent > 0 or heirlock_space_sessions_backup_absent > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} sessions name a backup that is not there."
      - alert: HeirlockBackupDidNotFinish
        expr: increase(heirlock_recoveries_undone_total[10m]) > 0 or increase(heirlock_space_recoveries_undone_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A recovery ended without the backup saying that it was done."
      - alert: HeirlockGraceStuck
        expr: heirlock_grace == 1 or heirlock_space_grace == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Nothing has been granted since a restart."
      - alert: HeirlockSessionsFailing
        expr: increase(heirlock_session_failures_total[15m]) > 3 or increase(heirlock_space_session_failures_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Sessions keep failing."
      - alert: HeirlockRequestsStuck
        expr: heirlock_oldest_wait_seconds > 300 or heirlock_space_oldest_wait_seconds > 300
        labels: { severity: warning }
        annotations:
          summary: "A request {{ with $labels.space }}in the space {{ . }}{{ else }}on shard {{ $labels.shard }}{{ end }} has waited for over five minutes."
      - alert: HeirlockWaitCycle
        expr: heirlock_wait_cycles > 0 or heirlock_space_wait_cycles > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Sessions are waiting for each other, which may be a deadlock."
      - alert: HeirlockAtLimit
        expr: >-
          increase(heirlock_limit_refusals_total[5m]) > 0 or increase(heirlock_connections_refused_total[5m]) > 0
          or increase(heirlock_space_limit_refusals_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Requests or connections are being refused because of a limit."
      - alert: HeirlockNearLimit
        expr: >-
          heirlock_locks / heirlock_locks_limit > 0.8
          or heirlock_memory_bytes / heirlock_memory_limit_bytes > 0.8
          or heirlock_sessions / heirlock_sessions_limit > 0.8
          or heirlock_space_locks / heirlock_space_locks_limit > 0.8
          or heirlock_space_memory_bytes / heirlock_space_memory_limit_bytes > 0.8
          or heirlock_space_sessions / heirlock_space_sessions_limit > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Locks, their memory or sessions are at {{ $value | humanizePercentage }} of their limit."
      - alert: HeirlockShardSaturated
        expr: rate(heirlock_shard_busy_seconds_total[5m]) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} is busy nearly all the time."
      - alert: HeirlockHandshakesFailing
        expr: rate(heirlock_handshake_failures_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Something keeps connecting without getting in."
