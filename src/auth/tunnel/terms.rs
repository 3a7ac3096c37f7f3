//! What rustls is set up to speak: TLS 1.3 with X25519, and no names, certificates or resumption.

use std::sync::{Arc, LazyLock};

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite, kx_group, sign};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme, SupportedCipherSuite,
};

use crate::auth::key::random;

/// What stands before an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub static CALLER: LazyLock<Arc<ClientConfig>> =
    LazyLock::new(|| caller(cipher_suite::TLS13_AES_128_GCM_SHA256));
pub static LISTENER: LazyLock<Arc<ServerConfig>> =
    LazyLock::new(|| listener(cipher_suite::TLS13_AES_128_GCM_SHA256));

/// Never the process's default, which is the host program's to choose.
#[expect(
    deprecated,
    reason = "for having no post-quantum exchange; the other provider is far larger"
)]
fn provider(preferred: SupportedCipherSuite) -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![preferred, cipher_suite::TLS13_CHACHA20_POLY1305_SHA256],
        kx_groups: vec![kx_group::X25519],
        ..ring::default_provider()
    })
}

fn caller(suite: SupportedCipherSuite) -> Arc<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(provider(suite))
        .with_protocol_versions(&[&TLS13])
        .expect("the suites are of that version")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ProvedLater))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.into()
}

/// TLS has a listener sign its handshake, so each process makes a key up for that.
fn listener(suite: SupportedCipherSuite) -> Arc<ServerConfig> {
    let key = sign::any_eddsa_type(&[PKCS8_PREFIX, &random()].concat().into());
    let key = key.expect("any seed makes a key");
    let public = key.public_key().expect("ring gives it").to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    let mut config = ServerConfig::builder_with_provider(provider(suite))
        .with_protocol_versions(&[&TLS13])
        .expect("the suites are of that version")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    config.into()
}

/// Takes any key and any signature, since anyone can make a key up and sign with it. The listener
/// shows who it is by its counterproof, and nothing that it says counts before that.
#[derive(Debug)]
struct ProvedLater;

impl ServerCertVerifier for ProvedLater {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

/// A caller and a listener whose keys last for only a few records.
#[cfg(test)]
pub fn short_lived() -> [rustls::Connection; 2] {
    let usual = cipher_suite::TLS13_AES_128_GCM_SHA256.tls13().unwrap();
    let common = rustls::CipherSuiteCommon { confidentiality_limit: 8, ..usual.common };
    let suite = (&*Box::leak(Box::new(rustls::Tls13CipherSuite { common, ..*usual }))).into();
    let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
    [
        rustls::ClientConnection::new(caller(suite), name).unwrap().into(),
        rustls::ServerConnection::new(listener(suite)).unwrap().into(),
    ]
}
