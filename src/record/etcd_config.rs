//! Where a cluster's etcd is. It exists in every build, so that one without etcd can say so.
#![cfg_attr(not(feature = "etcd"), allow(dead_code))]

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::model::limits::{ETCD_LEASE_DEFAULT, ETCD_LEASE_MAX, ETCD_LEASE_MIN};

/// How a server reaches etcd. Using it takes the `etcd` feature.
#[derive(Clone)]
#[must_use]
pub struct EtcdConfig {
    pub(crate) urls: Vec<String>,
    pub(crate) prefix: String,
    pub(crate) lease: Duration,
    pub(crate) authority: Option<PathBuf>,
    pub(crate) identity: Option<(PathBuf, PathBuf)>,
    pub(crate) user: Option<(String, Password)>,
    pub(crate) quota: Option<u64>,
}

#[derive(Clone)]
pub(crate) enum Password {
    Given(String),
    InFile(PathBuf),
}

impl EtcdConfig {
    /// `urls` are the members' client URLs, `http://` or `https://`, with commas between.
    pub fn new(urls: &str) -> Self {
        let urls = urls.split(',').map(str::trim).filter(|url| !url.is_empty());
        Self {
            urls: urls.map(Into::into).collect(),
            prefix: "/heirlock".into(),
            lease: ETCD_LEASE_DEFAULT,
            authority: None,
            identity: None,
            user: None,
            quota: None,
        }
    }

    /// What this cluster's keys start with, `/heirlock` by default.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How long a dead server stays the active one, 5 s by default. It is rounded up to whole
    /// seconds, and etcd may lengthen it.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Trusts the certificates in this PEM file, in place of the system's.
    pub fn ca_certificate(self, file: impl Into<PathBuf>) -> Self {
        Self { authority: Some(file.into()), ..self }
    }

    /// Presents this certificate to etcd. Both are PEM files.
    pub fn client_certificate(
        self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        Self { identity: Some((certificate.into(), key.into())), ..self }
    }

    /// Logs in as this user.
    pub fn user(self, name: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some((name.into(), Password::Given(password.into()))), ..self }
    }

    /// The same, with the password on a file's first line. Like the PEM files, that is read again
    /// for each new connection.
    pub fn user_with_password_file(
        self,
        name: impl Into<String>,
        file: impl Into<PathBuf>,
    ) -> Self {
        Self { user: Some((name.into(), Password::InFile(file.into()))), ..self }
    }

    /// etcd's `--quota-backend-bytes`, against which the server warns. By default what etcd says,
    /// or 2 GiB if it is too old to.
    pub fn quota(self, bytes: u64) -> Self {
        Self { quota: Some(bytes), ..self }
    }

    pub(crate) fn lease_seconds(&self) -> u64 {
        self.lease.as_secs_f64().ceil() as u64
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.authority.is_some()
            || self.identity.is_some()
            || self.urls.iter().any(|url| url.starts_with("https://"))
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if self.urls.is_empty() {
            return Err("--etcd names no member; use http://HOST:2379".into());
        }
        if let Some(url) = self.urls.iter().find(|url| url.contains([' ', '\t', '\n', ';'])) {
            return Err(format!("--etcd {url:?} looks like several URLs; put commas between them"));
        }
        if self.quota == Some(0) {
            return Err("--etcd-quota cannot be 0; leave it out for etcd's default".into());
        }
        if self.prefix.is_empty() {
            tracing::warn!("--etcd-prefix is empty, which is another cluster than the default one");
        }
        if self.uses_tls() && self.urls.iter().any(|url| url.starts_with("http://")) {
            return Err("with TLS, every --etcd URL must be https://".into());
        }
        if !(ETCD_LEASE_MIN..=ETCD_LEASE_MAX).contains(&self.lease) {
            return Err(format!(
                "--etcd-lease must be from {ETCD_LEASE_MIN:?} to {ETCD_LEASE_MAX:?}"
            ));
        }
        Ok(())
    }
}

/// Leaves the password out.
impl fmt::Debug for EtcdConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("EtcdConfig");
        fields.field("urls", &self.urls).field("prefix", &self.prefix).field("lease", &self.lease);
        fields.finish_non_exhaustive()
    }
}
