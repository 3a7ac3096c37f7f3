//! Calls to etcd, on one member at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use tokio::sync::watch;

use super::EtcdError;
use crate::record::EtcdConfig;
use crate::record::etcd_config::Password;

const TIMEOUT_MIN: Duration = Duration::from_millis(500);
/// However long the lease: a start, a hand-over and a join each wait this long for a silent member.
const TIMEOUT_MAX: Duration = Duration::from_secs(5);

/// The client library would spread calls over all members, and so keep meeting a stalled one.
/// This stays with a member until a call fails, and then logs in afresh at the next. Its clones
/// move on together.
#[derive(Clone)]
pub struct Members {
    config: Arc<EtcdConfig>,
    /// It counts as changed only when a member has been silent, so that others stop waiting for it.
    current: watch::Sender<Current>,
}

#[derive(Clone, Default)]
struct Current {
    turn: usize,
    client: Option<Client>,
}

impl Members {
    pub fn new(config: &EtcdConfig) -> Result<Self, EtcdError> {
        let members = Self { config: config.clone().into(), current: watch::Sender::default() };
        members.options().and(members.login())?;
        Ok(members)
    }

    pub fn len(&self) -> usize {
        self.config.urls.len()
    }

    pub async fn call<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, EtcdError> {
        let mut silence = self.current.subscribe();
        let Current { turn, client } = silence.borrow_and_update().clone();
        let url = &self.config.urls[turn % self.len()];
        // It takes tens of kilobytes, which would add up in each caller, and in each idle space.
        let attempt = Box::pin(async {
            let mut client = match client {
                Some(client) => client,
                None => {
                    let client = self.connect(url).await?;
                    self.replace(turn, Current { turn, client: Some(client.clone()) }, false);
                    client
                }
            };
            call(&mut client)
                .await
                .map_err(|error| EtcdError::of(error, self.config.user.is_some()))
        });
        let timeout = (self.config.lease / 4).clamp(TIMEOUT_MIN, TIMEOUT_MAX);
        let answer = tokio::select! {
            biased;
            answer = tokio::time::timeout(timeout, attempt) => answer.ok(),
            _ = silence.changed(), if self.len() > 1 => None,
        };
        let is_silent = answer.is_none();
        let error = match answer.unwrap_or(Err(EtcdError::Unavailable("timed out".into()))) {
            Err(EtcdError::Unavailable(cause)) => EtcdError::Unavailable(format!("{url}: {cause}")),
            Err(error @ EtcdError::Refused(_)) => error,
            answered => return answered,
        };
        self.replace(turn, Current { turn: turn + 1, client: None }, is_silent);
        Err(error)
    }

    /// Tries each member until one answers.
    pub async fn call_any<T>(
        &mut self,
        call: impl AsyncFn(&mut Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, EtcdError> {
        for _ in 1..self.len() {
            match self.call(&call).await {
                Err(EtcdError::Unavailable(_)) => {}
                answered => return answered,
            }
        }
        self.call(&call).await
    }

    /// Unless another call has moved on from that turn already.
    fn replace(&self, turn: usize, next: Current, tells_others: bool) {
        self.current.send_if_modified(|current| {
            let is_current = current.turn == turn;
            if is_current {
                *current = next;
            }
            is_current && tells_others
        });
    }

    /// It reads the files each time, since certificates and passwords are replaced.
    async fn connect(&self, url: &str) -> Result<Client, EtcdError> {
        let options = self.options()?;
        if let Some((user, password)) = self.login()? {
            let options = options.clone().with_user(user, password).with_auto_token_refresh(true);
            match Client::connect([url], Some(options)).await {
                Err(error) if EtcdError::says_logins_are_off(&error) => {}
                connected => return connected.map_err(|error| EtcdError::of(error, false)),
            }
        }
        Client::connect([url], Some(options)).await.map_err(|error| EtcdError::of(error, false))
    }

    fn options(&self) -> Result<ConnectOptions, EtcdError> {
        let options = ConnectOptions::new().with_require_leader(true);
        if !self.config.uses_tls() {
            return Ok(options);
        }
        let mut tls = match &self.config.authority {
            Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => TlsOptions::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &self.config.identity {
            tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        Ok(options.with_tls(tls))
    }

    fn login(&self) -> Result<Option<(String, String)>, EtcdError> {
        let Some((user, password)) = &self.config.user else { return Ok(None) };
        let password = match password {
            Password::Given(password) => password.clone(),
            Password::InFile(path) => {
                read(path)?.trim_start_matches('\u{feff}').lines().next().unwrap_or("").into()
            }
        };
        Ok(Some((user.clone(), password)))
    }
}

/// A pipe can be read only once in a process, and a secret's file may be removed after the start.
fn read(path: &PathBuf) -> Result<String, EtcdError> {
    static LAST_READ: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());
    let mut last_read = LAST_READ.lock().expect("nothing panics under it");
    match last_read.get(path) {
        Some(text) if !path.is_file() => Ok(text.clone()),
        last => {
            let text = std::fs::read_to_string(path).or_else(|error| {
                last.cloned().ok_or_else(|| EtcdError::File(path.clone(), error))
            })?;
            last_read.insert(path.clone(), text.clone());
            Ok(text)
        }
    }
}
