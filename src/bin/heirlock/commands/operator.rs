//! An operator's connection.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use heirlock::LockId;
use heirlock::internals::auth::{Denial, KeyRing, Nonces, with_reload};
use heirlock::internals::client::{ServerList, connect_unix};
use heirlock::internals::model::limits::{OPERATORS_MAX, SERVERS_LEARNED_MAX};
use heirlock::internals::model::{Address, ClusterId, Epoch};
use heirlock::internals::rdma::BlockingStream;
use heirlock::internals::wire::operator::{Answer, Query};
use heirlock::internals::wire::{
    ControlRequest, Fault, Features, Frame, Greeting, Heard, Hello, Message, Opcode, Redirect,
    Rejection, Route, Tunneled, Welcome, split_frame,
};
use serde::de::DeserializeOwned;

use super::options::Shared;
use super::visitor::{NoSpaces, UnknownSpace, Unlisted, Visitor};
use crate::remedies::explain;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Some answers wait for the server's disk.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// Leaves room for other operators.
const ORDERS_AT_ONCE_MAX: usize = OPERATORS_MAX / 2;

trait Stream: Read + Write {
    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()>;
}

impl Stream for TcpStream {
    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        self.set_read_timeout(Some(timeout)).and(self.set_write_timeout(Some(timeout)))
    }
}

impl Stream for UnixStream {
    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        self.set_nonblocking(false)?;
        self.set_read_timeout(Some(timeout)).and(self.set_write_timeout(Some(timeout)))
    }
}

impl Stream for BlockingStream {
    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        self.timeout = timeout;
        Ok(())
    }
}

pub struct Operator {
    pub address: Address,
    route: Route,
    visitor: Box<Visitor>,
    stream: Box<Tunneled<Box<dyn Stream>>>,
    input: Vec<u8>,
    /// How much of `input` has been parsed.
    taken: usize,
    shards: usize,
    cluster: ClusterId,
    pub epoch: Epoch,
    /// Further connections to the same thread.
    helpers: Vec<Self>,
}

/// What a server turned out to be.
pub enum Found {
    Active(Operator),
    Standby(Redirect),
    Unreachable(anyhow::Error),
}

impl Found {
    pub fn at(address: Address, visitor: &Visitor, tie: Option<ClusterId>) -> Self {
        let found = Operator::greet(address, Route::Control, visitor)
            .unwrap_or_else(|error| Self::Unreachable(visitor.interpret(error)));
        match found.cluster().zip(tie) {
            Some((its, tie)) if its != tie => Self::Unreachable(Stranger { its, tie }.into()),
            _ => found,
        }
    }

    fn cluster(&self) -> Option<ClusterId> {
        match self {
            Self::Active(operator) => Some(operator.cluster),
            Self::Standby(redirect) => Some(redirect.cluster).filter(|&it| it != 0),
            Self::Unreachable(error) => error.downcast_ref::<Stranger>().map(|it| it.its),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it is of cluster {its:032x}, not {tie:032x}")]
pub struct Stranger {
    its: ClusterId,
    tie: ClusterId,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OtherCluster(pub String);

/// The cluster of all those that have named one.
pub fn check_one_cluster(servers: &[(Address, Found)]) -> Result<Option<ClusterId>, OtherCluster> {
    let mut known = servers.iter().filter_map(|(address, found)| Some((address, found.cluster()?)));
    let Some((first_server, first)) = known.next() else { return Ok(None) };
    match known.find(|it| it.1 != first) {
        None => Ok(Some(first)),
        Some((server, other)) => Err(OtherCluster(format!(
            "{first_server} is of cluster {first:032x} and {server} of {other:032x}, so two clients can hold one lock"
        ))),
    }
}

pub fn visit(shared: &Shared, address: Address) -> anyhow::Result<Found> {
    Ok(Found::at(address, &Visitor::operator(shared)?, shared.cluster))
}

/// Calls on each server that is named or that a standby points at, as the caller goes on asking.
pub fn visit_servers(shared: &Shared) -> anyhow::Result<impl Iterator<Item = (Address, Found)>> {
    let mut servers = ServerList::new(&shared.server)?.resolve()?;
    let (visitor, tie) = (Visitor::operator(shared)?, shared.cluster);
    Ok((0..servers.len() + SERVERS_LEARNED_MAX).map_while(move |index| {
        let address = *servers.get(index)?;
        let found = Found::at(address, &visitor, tie);
        if let Found::Standby(redirect) = &found {
            servers
                .extend(address.counterpart(&redirect.active).filter(|it| !servers.contains(it)));
        }
        Some((address, found))
    }))
}

/// The error for when none of these was the active server.
pub fn none_active(servers: &[(Address, Found)]) -> anyhow::Error {
    for (_, found) in servers {
        if let Found::Unreachable(error) = found
            && let Some(unknown) = error.downcast_ref::<UnknownSpace>()
        {
            return heirlock::Error::Config(unknown.to_string()).into();
        }
    }
    let reasons = servers.iter().filter_map(|(address, found)| match found {
        Found::Active(_) => None,
        Found::Standby(redirect) => Some(format!("{address}: {redirect}")),
        Found::Unreachable(error) => Some(format!("{address}: {}", explain(error))),
    });
    let reasons = reasons.collect::<Vec<_>>().join("; ");
    // Starting a server would not help with these.
    let has_own_remedy = |(address, found): &(Address, Found)| {
        let Found::Unreachable(error) = found else { return false };
        let kind = error.downcast_ref().map(io::Error::kind);
        let is_bad_path =
            matches!(kind, Some(ErrorKind::PermissionDenied | ErrorKind::InvalidInput));
        error.is::<Denial>()
            || error.is::<Fault>()
            || error.is::<Stranger>()
            || error.is::<NoSpaces>()
            || error.is::<Unlisted>()
            || (is_bad_path && address.socket().is_none())
    };
    match servers.iter().any(|(_, found)| matches!(found, Found::Standby(_))) {
        _ if servers.iter().any(has_own_remedy) => anyhow!("{reasons}"),
        true => anyhow!("no server is active ({reasons}); wait for the election, or check etcd"),
        false => anyhow!(
            "cannot reach a server ({reasons}); start `heirlock serve`, or name one with --server"
        ),
    }
}

impl Operator {
    /// Connects to the control thread of the active server.
    pub fn connect(shared: &Shared) -> anyhow::Result<Self> {
        let mut others = Vec::new();
        for server in visit_servers(shared)? {
            others.push(server);
            if shared.cluster.is_none() {
                check_one_cluster(&others)?;
            }
            if let Some((_, Found::Active(operator))) =
                others.pop_if(|it| matches!(it.1, Found::Active(_)))
            {
                return Ok(operator);
            }
        }
        Err(none_active(&others))
    }

    /// The active one among these. A deposed server may not know it yet.
    pub fn newest(servers: &mut [(Address, Found)]) -> Option<&mut Self> {
        let operators = servers.iter_mut().filter_map(|(_, found)| match found {
            Found::Active(operator) => Some(operator),
            _ => None,
        });
        operators.max_by_key(|operator| operator.epoch)
    }

    /// Connects to each shard of the same server in turn.
    pub fn shards(&self) -> impl Iterator<Item = anyhow::Result<Self>> {
        (0..self.shards).map(|shard| self.open(Route::Shard(shard)))
    }

    pub fn shard_of(&self, lock: LockId) -> anyhow::Result<Self> {
        self.open(Route::Shard(lock.shard(self.shards)))
    }

    /// Passes each row of the answer to `row`, and returns the cursor if there is another page.
    pub fn ask<'a>(
        &mut self,
        query: impl Message<'a>,
        row: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<u32>> {
        self.put(query)?;
        self.read_answer(row)
    }

    /// Gives many orders, and passes each row of their answers to `row`. A connection takes one at
    /// a time, so they go over several, which lets them share the server's writes.
    pub fn order_all(
        &mut self,
        orders: &[Query],
        mut row: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        while self.helpers.len() < orders.len().min(ORDERS_AT_ONCE_MAX) {
            self.helpers.push(self.open(self.route)?);
        }
        for round in orders.chunks(ORDERS_AT_ONCE_MAX) {
            let helpers = &mut self.helpers[..round.len()];
            helpers.iter_mut().zip(round).try_for_each(|(it, &order)| it.put(order))?;
            helpers.iter_mut().try_for_each(|it| it.read_answer(&mut row).map(drop))?;
        }
        Ok(())
    }

    fn put<'a>(&mut self, query: impl Message<'a>) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        query.encode(&mut bytes);
        self.send(&bytes)
    }

    fn read_answer(
        &mut self,
        mut row: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<u32>> {
        loop {
            let (frame, body) = self.next_frame().context("the server did not answer")?;
            match Answer::decode(frame, body)? {
                Answer::Row(json) => row(json)?,
                Answer::End(cursor) => return Ok(cursor),
                Answer::Error(reason) => bail!("{}", String::from_utf8_lossy(reason)),
            }
        }
    }

    /// The rows of an answer that has one page.
    pub fn rows<T: DeserializeOwned>(&mut self, query: Query) -> anyhow::Result<Vec<T>> {
        let mut rows = Vec::new();
        self.ask(query, |json| Ok(serde_json::from_slice(json).map(|row| rows.push(row))?))?;
        Ok(rows)
    }

    pub fn with_short_timeout(mut self) -> anyhow::Result<Self> {
        self.set_short_timeout().map(|()| self)
    }

    pub fn set_short_timeout(&mut self) -> anyhow::Result<()> {
        self.set_timeout(CONNECT_TIMEOUT)
    }

    pub fn set_timeout(&mut self, timeout: Duration) -> anyhow::Result<()> {
        Ok(self.stream.raw.set_timeout(timeout)?)
    }

    /// Fills whole packets each way, with frames that an operator's connection skips and says so.
    pub fn send_burst(&mut self) -> anyhow::Result<()> {
        const FRAMES: usize = (64 << 10) / Frame::BYTES;
        let mut frame = Vec::new();
        ControlRequest::Heartbeat(0).encode(&mut frame);
        self.send(&frame.repeat(FRAMES))?;
        (0..FRAMES).try_for_each(|_| match self.next_frame() {
            Err(error) if error.downcast_ref() != Some(&Fault::UnknownOpcode) => Err(error),
            _ => Ok(()),
        })
    }

    fn open(&self, route: Route) -> anyhow::Result<Self> {
        match Self::greet(self.address, route, &self.visitor)? {
            Found::Active(operator) => Ok(operator),
            _ => bail!("{} is no longer the active server; try again", self.address),
        }
    }

    fn greet(address: Address, route: Route, visitor: &Visitor) -> anyhow::Result<Found> {
        let Visitor { keys, space, role } = visitor;
        let mut stream: Box<dyn Stream> = match address {
            Address::Tcp(address) => {
                Box::new(TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?)
            }
            Address::Rdma(address) => Box::new(BlockingStream::connect(address, route.number())?),
            Address::Unix(path) => Box::new(connect_unix(path)?),
        };
        stream.set_timeout(CONNECT_TIMEOUT)?;
        let (hello, mut output) = (
            Hello { features: Features::REASONS, ..Hello::new(route, *role) }.within(*space),
            Vec::new(),
        );
        let ring = keys.as_ref().map(KeyRing::of);
        let mut greeting = Greeting::open(hello, ring, &mut Nonces::Random, &mut output);
        let mut operator = Self {
            address,
            route,
            visitor: visitor.clone().into(),
            stream: Tunneled::new(stream).into(),
            input: Vec::new(),
            taken: 0,
            shards: 0,
            cluster: 0,
            epoch: 0,
            helpers: Vec::new(),
        };
        let welcome = loop {
            if greeting.is_securing() {
                // Nothing that came in the clear may pass for something that was sealed.
                operator.input.truncate(operator.taken);
                operator.stream.secure(&mut greeting, &mut output)?;
            }
            operator.send(&std::mem::take(&mut output))?;
            let (frame, body) = operator.next_frame()?;
            if with_reload(keys.as_ref(), || greeting.hear(frame, body, &mut output))?
                == Heard::Answer
            {
                if let Ok(redirect) = Redirect::decode(frame, body) {
                    return Ok(Found::Standby(redirect));
                }
                break Welcome::decode(frame, body)?;
            }
        };
        anyhow::ensure!(welcome.confirms(*space), NoSpaces);
        Welcome { shards: operator.shards, cluster: operator.cluster, epoch: operator.epoch, .. } =
            welcome;
        operator.stream.raw.set_timeout(ANSWER_TIMEOUT)?;
        Ok(Found::Active(operator))
    }

    fn send(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        match self.stream.write_all(bytes) {
            // The server may have said why it hung up, so the end is left to the read.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }

    fn next_frame(&mut self) -> anyhow::Result<(&Frame, &[u8])> {
        while split_frame(&mut &self.input[self.taken..]).is_none() {
            self.input.drain(..std::mem::take(&mut self.taken));
            let mut chunk = [0; 16 << 10];
            match self.stream.read(&mut chunk) {
                Ok(0) => bail!("connection closed"),
                Ok(count) => self.input.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("timed out"),
                Err(error) => bail!("{error}"),
            }
        }
        let (frame, body) = split_frame(&mut &self.input[self.taken..]).expect("just seen");
        self.taken += Frame::BYTES + body.len();
        if frame.opcode() == Ok(Opcode::Rejection) {
            bail!(Rejection::decode(frame, body)?.fault);
        }
        Ok((frame, body))
    }
}
