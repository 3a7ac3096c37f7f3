//! Watches how full etcd is. It keeps every version of every key until it is compacted, and that
//! would discard other users' history too, so it is left to the operator.

use std::time::Duration;

use super::threads::{ControlMail, Mailbox};
use crate::dispatch::ToServer;
use crate::record::EtcdConfig;
use crate::record::etcd::{Etcd, EtcdError, Usage};
use crate::wire::operator::EtcdRow;

const INTERVAL: Duration = Duration::from_secs(2);
/// Before 3.6 etcd does not say what its quota is.
const QUOTA_DEFAULT: u64 = 2 << 30;

/// What is known before etcd has been asked.
pub fn first_row(config: &EtcdConfig) -> EtcdRow {
    let (lease_ms, quota_bytes) =
        (config.lease_seconds() * 1000, config.quota.unwrap_or(QUOTA_DEFAULT));
    EtcdRow { lease_ms, bytes: None, quota_bytes, alarm: false }
}

/// `etcd` is its own, so that being refused here disturbs nothing else.
pub async fn run(mut etcd: Etcd, config: &EtcdConfig, control: Mailbox<ControlMail>) {
    let (mut row, mut tenths_logged) = (first_row(config), 0);
    let mut was_refused = false;
    loop {
        match etcd.usage().await {
            Ok(Usage { bytes, quota, has_alarm }) => {
                row.alarm = has_alarm;
                (row.bytes, row.quota_bytes) =
                    (Some(bytes), config.quota.or(quota).unwrap_or(QUOTA_DEFAULT));
                control.tell_server(ToServer::Etcd(row));
                let tenths = if row.is_filling() { bytes * 10 / row.quota_bytes } else { 0 };
                if std::mem::replace(&mut tenths_logged, tenths) < tenths {
                    tracing::warn!(
                        bytes,
                        quota = row.quota_bytes,
                        "etcd is filling up, and at its quota nobody can join and no standby can take over; \
                         give it --auto-compaction-retention, or name a larger quota with --etcd-quota"
                    );
                }
            }
            Err(EtcdError::Refused(cause)) if !std::mem::replace(&mut was_refused, true) => {
                tracing::warn!(cause, "etcd does not say how full it is, so watch its own metrics");
            }
            Err(error) => tracing::debug!(%error, "cannot tell how full etcd is"),
        }
        tokio::time::sleep(if row.bytes.is_some() { INTERVAL } else { 5 * INTERVAL }).await;
    }
}
