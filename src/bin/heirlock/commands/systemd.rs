//! Tells systemd how the server is doing. Without `NOTIFY_SOCKET` it does nothing.

use sd_notify::NotifyState;

/// A standby is ready too: it may never be elected, and systemd would kill it for starting slowly.
pub fn notify_ready() {
    notify(NotifyState::Ready);
}

pub fn notify_stopping() {
    notify(NotifyState::Stopping);
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd; check NOTIFY_SOCKET");
    }
}
