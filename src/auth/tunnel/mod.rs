//! One TLS 1.3 session, with no I/O.
//!
//! By itself it says nothing about who the peer is. That takes proofs which cover its
//! [binding](Tunnel::binding).

mod terms;

use std::io::{BufRead, Write};

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-heirlock-proof";
const STARTS: &str = "the terms are sound, and the kernel has random numbers";
/// Four whole records. rustls has no more than this in hand, however large a batch is.
const SEALED_AT_ONCE_BYTES: usize = 64 << 10;

/// The same at both ends of one session, and in no other.
pub type Binding = [u8; 32];

/// Nothing more can be read, so the connection is to be dropped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the encrypted stream is broken: {0}")]
pub struct Broken(String);

impl Broken {
    fn by(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

pub struct Tunnel {
    tls: Connection,
    /// Goes out first, as it is.
    preface: Vec<u8>,
}

impl Tunnel {
    /// The caller's end, which speaks first.
    pub fn dial() -> Box<Self> {
        // An address is never sent, and nothing checks it.
        let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
        Self::over(ClientConnection::new(terms::CALLER.clone(), name).expect(STARTS))
    }

    pub fn accept() -> Box<Self> {
        Self::over(ServerConnection::new(terms::LISTENER.clone()).expect(STARTS))
    }

    /// For a session on other terms.
    pub fn over(tls: impl Into<Connection>) -> Box<Self> {
        let mut tls = tls.into();
        tls.set_buffer_limit(None);
        Box::new(Self { tls, preface: Vec::new() })
    }

    /// Whether the key exchange is over, which is all of the handshake that takes long.
    pub fn has_exchanged_keys(&self) -> bool {
        self.tls.negotiated_key_exchange_group().is_some()
    }

    /// There is none until the handshake is over.
    pub fn binding(&self) -> Option<Binding> {
        let export = || self.tls.export_keying_material([0; 32], EXPORTER_LABEL, None).ok();
        (!self.tls.is_handshaking()).then(export)?
    }

    /// Has these bytes, which are ready for the wire, go before any that it seals.
    pub fn put_first(&mut self, bytes: Vec<u8>) {
        self.preface.extend(bytes);
    }

    /// Whether [`seal`](Self::seal) would write something even if it were given nothing.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.preface.is_empty() || self.tls.wants_write()
    }

    /// Appends what TLS itself has to say, and then `plain`: as one record, up to 16 KiB.
    /// Once it is broken, that is only the alert.
    pub fn seal(&mut self, mut plain: &[u8], wire: &mut Vec<u8>) {
        if !self.preface.is_empty() {
            wire.extend(std::mem::take(&mut self.preface));
        }
        loop {
            while self.tls.wants_write() {
                self.tls.write_tls(wire).expect("a vector takes everything");
            }
            if plain.is_empty() {
                return;
            }
            // It stops short to change keys.
            let taken = self.tls.writer().write(&plain[..plain.len().min(SEALED_AT_ONCE_BYTES)]);
            plain = &plain[taken.unwrap_or(plain.len())..];
        }
    }

    /// Takes all of `wire`, and passes on the contents of each record that is now whole.
    pub fn open(&mut self, mut wire: &[u8], mut take: impl FnMut(&[u8])) -> Result<(), Broken> {
        while !wire.is_empty() {
            if self.tls.read_tls(&mut wire).map_err(Broken::by)? == 0 {
                return Err(Broken::by("it goes on after its end"));
            }
            let state = self.tls.process_new_packets().map_err(Broken::by)?;
            let (mut unread, mut reader) = (state.plaintext_bytes_to_read(), self.tls.reader());
            while unread > 0 {
                let plain = reader.fill_buf().map_err(Broken::by)?;
                let count = plain.len();
                take(plain);
                reader.consume(count);
                unread -= count;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carry(from: &mut Tunnel, plain: &[u8], to: &mut Tunnel, piece: usize) -> Vec<u8> {
        let (mut wire, mut opened) = (Vec::new(), Vec::new());
        from.seal(plain, &mut wire);
        wire.chunks(piece).for_each(|it| to.open(it, |it| opened.extend(it)).unwrap());
        opened
    }

    fn pair() -> [Box<Tunnel>; 2] {
        let [mut caller, mut listener] = [Tunnel::dial(), Tunnel::accept()];
        assert!(!listener.has_exchanged_keys());
        carry(&mut caller, &[], &mut listener, 1);
        assert!(listener.has_exchanged_keys() && listener.binding().is_none());
        carry(&mut listener, &[], &mut caller, 1);
        carry(&mut caller, &[], &mut listener, 1);
        assert!(!caller.has_output() && !listener.has_output(), "a ticket was sent");
        [caller, listener]
    }

    #[test]
    fn only_the_two_ends_of_one_session_share_a_binding() {
        let ([caller, listener], [other, _]) = (pair(), pair());
        assert_eq!(caller.binding().unwrap(), listener.binding().unwrap());
        assert_ne!(caller.binding(), other.binding());
    }

    #[test]
    fn a_batch_is_one_record_and_any_amount_arrives_in_any_pieces() {
        let [mut caller, mut listener] = pair();
        for (length, piece) in [(1, 1), (16 << 10, 4097), (200_001, 1000), (200_001, usize::MAX)] {
            let plain = Vec::from_iter((0..length).map(|it| (it % 251) as u8));
            assert!(carry(&mut caller, &plain, &mut listener, piece) == plain);
        }
        let mut wire = Vec::new();
        listener.seal(&[0; 4096], &mut wire);
        assert_eq!(wire.len(), 4096 + 22);
    }

    /// AES-GCM's keys last for 2^24 records, which one busy connection sends in minutes.
    #[test]
    fn it_goes_on_when_keys_wear_out() {
        let [mut caller, mut listener] = terms::short_lived().map(Tunnel::over);
        carry(&mut caller, &[], &mut listener, 1);
        carry(&mut listener, &[], &mut caller, 1);
        for length in (0..40).map(|it| 1 + it % 7 * 9000) {
            let plain = vec![length as u8; length];
            assert!(carry(&mut caller, &plain, &mut listener, 5000) == plain);
            assert!(carry(&mut listener, b"answer", &mut caller, 5000) == b"answer");
        }
    }
}
