//! Calls to etcd, on one member at a time.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};

use crate::record::{Damage, EtcdConfig};

/// gRPC's codes for a request that would fail again: an invalid argument, permission denied, a
/// failed precondition, and unauthenticated.
const REFUSALS: [i32; 4] = [3, 7, 9, 16];
const NOT_FOUND: i32 = 5;
const TIMEOUT_MIN: Duration = Duration::from_millis(500);
/// However long the lease: a start, a hand-over and a join each wait this long for a silent member.
const TIMEOUT_MAX: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error(
        "etcd does not answer ({0}); check that it has a quorum, and --etcd and its TLS options"
    )]
    Unavailable(String),
    #[error(
        "etcd refuses ({0}); check --etcd, --etcd-user, its password, and its rights to the prefix"
    )]
    Refused(String),
    #[error("cannot read {0:?}, which is for etcd: {1}")]
    File(PathBuf, std::io::Error),
    #[error(
        "the record in etcd is damaged or unusable, and was left untouched: {0}. Restore it and run \
         `heirlock record restored`; or remove it, and keep every server stopped for the longest lease"
    )]
    Damaged(#[from] Damage),
    #[error("etcd no longer has this server's lease")]
    NotFound,
    #[error("etcd no longer has this server as the active one")]
    Deposed,
}

impl From<etcd_client::Error> for EtcdError {
    fn from(error: etcd_client::Error) -> Self {
        use etcd_client::Error::{GRpcStatus, InvalidArgs, InvalidUri, TransportError};
        let root = |error: &dyn Error| {
            Some(std::iter::successors(error.source(), |&it| it.source()).last()?.to_string())
        };
        match error {
            GRpcStatus(status) if status.code() as i32 == NOT_FOUND => Self::NotFound,
            GRpcStatus(status) if REFUSALS.contains(&(status.code() as i32)) => {
                Self::Refused(status.message().into())
            }
            GRpcStatus(status) => {
                Self::Unavailable(root(&status).unwrap_or(status.message().into()))
            }
            TransportError(error) => Self::Unavailable(root(&error).unwrap_or(error.to_string())),
            error @ (InvalidArgs(_) | InvalidUri(_)) => Self::Refused(error.to_string()),
            error => Self::Unavailable(error.to_string()),
        }
    }
}

/// The client library would spread calls over all members, and so keep meeting a stalled one.
/// This stays with a member until a call fails, and then logs in afresh at the next.
#[derive(Clone)]
pub struct Members {
    urls: Vec<String>,
    options: ConnectOptions,
    timeout: Duration,
    current: usize,
    client: Option<Client>,
}

impl Members {
    pub fn new(config: &EtcdConfig) -> Result<Self, EtcdError> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|error| EtcdError::File(path.clone(), error))
        };
        let mut options = ConnectOptions::new().with_require_leader(true);
        if let Some((user, password)) = &config.user {
            options = options.with_user(user, password).with_auto_token_refresh(true);
        }
        if config.uses_tls() {
            let mut tls = match &config.authority {
                Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(path)?)),
                None => TlsOptions::new().with_native_roots(),
            };
            if let Some((certificate, key)) = &config.identity {
                tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
            }
            options = options.with_tls(tls);
        }
        let timeout = (config.lease / 4).clamp(TIMEOUT_MIN, TIMEOUT_MAX);
        Ok(Self { urls: config.urls.clone(), options, timeout, current: 0, client: None })
    }

    pub fn len(&self) -> usize {
        self.urls.len()
    }

    pub async fn call<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, EtcdError> {
        let url = &self.urls[self.current];
        let attempt = async {
            let client = match &mut self.client {
                Some(client) => client,
                none => none.insert(Client::connect([url], Some(self.options.clone())).await?),
            };
            Ok(call(client).await?)
        };
        let timed_out = |_| Err(EtcdError::Unavailable("timed out".into()));
        let error = match tokio::time::timeout(self.timeout, attempt)
            .await
            .unwrap_or_else(timed_out)
        {
            Err(EtcdError::Unavailable(cause)) => EtcdError::Unavailable(format!("{url}: {cause}")),
            Err(error @ EtcdError::Refused(_)) => error,
            answered => return answered,
        };
        (self.client, self.current) = (None, (self.current + 1) % self.urls.len());
        Err(error)
    }

    /// Tries each member until one answers.
    pub async fn call_any<T>(
        &mut self,
        call: impl AsyncFn(&mut Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, EtcdError> {
        for _ in 1..self.urls.len() {
            match self.call(&call).await {
                Err(EtcdError::Unavailable(_)) => {}
                answered => return answered,
            }
        }
        self.call(&call).await
    }
}
