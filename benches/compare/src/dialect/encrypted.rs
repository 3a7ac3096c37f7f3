//! Heirlock and Redis inside TLS 1.3, with the same cipher and the same code in the generator.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use heirlock::Keys;
use heirlock::internals::auth::{Key, KeyRing, Tunnel};
use heirlock::internals::wire::{Features, Tunneled};
use heirlock_harness::{Process, command};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use socket2::{SockAddr, Socket};
use tempfile::TempDir;

use super::{Dialect, Heirlock, Redis, Step};
use crate::pipe::connect;
use crate::session::Control;

static SECRETS: OnceLock<Secrets> = OnceLock::new();

/// The files `cluster.key` for Heirlock, and `redis.crt` and `redis.key`.
pub struct Secrets(PathBuf);

impl Secrets {
    /// They last as long as the result does.
    pub fn make() -> Result<TempDir> {
        let directory = TempDir::new()?;
        std::fs::write(directory.path().join("cluster.key"), Key::generate().reveal())?;
        let words = "req -x509 -newkey ed25519 -nodes -keyout redis.key -out redis.crt -subj /CN=redis \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        Process::run(command("openssl", words).current_dir(&directory)).succeeds();
        ensure!(SECRETS.set(Self(directory.path().into())).is_ok(), "there are secrets already");
        Ok(directory)
    }

    pub fn path(name: impl AsRef<Path>) -> Result<PathBuf> {
        Ok(SECRETS.get().context("there are no secrets")?.0.join(name))
    }
}

/// A dialect whose connection goes through a tunnel.
pub struct Encrypted<D>(D, Option<Box<Tunnel>>);

pub trait Encrypts: Dialect {
    fn open_encrypted(address: &SockAddr) -> Result<(Self, Tunneled<Socket>)>;
}

impl Encrypts for Heirlock {
    fn open_encrypted(address: &SockAddr) -> Result<(Self, Tunneled<Socket>)> {
        let keys = KeyRing::of(&Keys::from_file(Secrets::path("cluster.key")?)?);
        let (control, shard) = Control::join_keyed(
            heirlock::internals::model::SpaceName::DEFAULT,
            address,
            Features::empty(),
            Some(keys),
        )?;
        Ok((Self(control), shard))
    }
}

impl Encrypts for Redis<false> {
    fn open_encrypted(address: &SockAddr) -> Result<(Self, Tunneled<Socket>)> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(Secrets::path("redis.crt")?)?)?;
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        #[expect(deprecated, reason = "it is the one that Heirlock has")]
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
        let config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut tls = ClientConnection::new(config.into(), "127.0.0.1".try_into()?)?;
        let mut stream = Tunneled::new(connect(address)?);
        tls.complete_io(&mut stream.raw)?;
        stream.tunnel = Some(Tunnel::over(tls));
        Ok((Self::greet(&mut stream)?, stream))
    }
}

impl<D: Encrypts> Dialect for Encrypted<D> {
    fn open(address: &SockAddr) -> Result<(Self, Socket)> {
        let (dialect, stream) = D::open_encrypted(address)?;
        ensure!(stream.tunnel.is_some(), "it does not encrypt");
        Ok((Self(dialect, stream.tunnel), stream.raw))
    }

    fn take_tunnel(&mut self) -> Option<Box<Tunnel>> {
        self.1.take()
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        self.0.encode(step, output);
    }

    #[inline]
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>> {
        self.0.decode(step, input)
    }

    #[inline]
    fn renew(&mut self, now: u64) -> Result<()> {
        self.0.renew(now)
    }
}
