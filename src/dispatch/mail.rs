//! What a server's threads send each other. Each thread has one queue, which keeps its order.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

use super::{ControlStats, SpaceId, Ticket};
use crate::auth::Tunnel;
use crate::model::{Address, Epoch, Life, Origin, SpaceName, SpaceSettings, Time};
use crate::record::Record;
use crate::replica::{PassedTable, Replica, Stamp};
use crate::roster::Start;
use crate::roster::mail::{News, Report, Term};
use crate::transport::PeerId;
use crate::wire::operator::EtcdRow;
use crate::wire::spaces::Listed;
use crate::wire::{Hello, Redirect, Route};

/// To the control thread, about the whole server.
pub enum ToServer {
    /// Stand by for this space too.
    Open(SpaceId, SpaceName, SpaceSettings),
    /// It has been deleted.
    Close(SpaceId),
    /// From the catalog. It follows the mail that opens and closes what the rows say.
    Answer(Ticket, Result<Arc<[Listed]>, String>),
    /// Where this server's clients are to go from now on.
    Advertise(Vec<Address>),
    Etcd(EtcdRow),
    /// Stop every space.
    Stop,
    Examine(mpsc::Sender<ControlStats>),
}

/// This and the rest are about one space.
pub enum ToControl {
    /// From the shard with this index.
    Report(Epoch, usize, Report),
    /// Be the active server until this time. The record of the new epoch is durable.
    Elected(Box<Start>, Time),
    Renewed(Time),
    StandBy(Redirect),
    /// Whether to link to the active server from now on. At first it does.
    MayFollow(bool),
    /// Hand over to this server, or call that off (T4).
    MoveTo(Option<Address>),
    Revise(SpaceSettings),
    /// Nobody has the `active` key, and the record names a standby, which may be this one (R7).
    Vacant,
    Written(Result<(), String>),
    /// One thread's answer to `StopFollowing`, by the active server's shard.
    Replicas(Life, Vec<(usize, Replica)>),
    /// Pass the table on, and then say `Stopped` (R6).
    Stop,
}

#[derive(Clone)]
pub enum ToShard {
    Open(SpaceName, SpaceSettings),
    Revise(SpaceSettings),
    Close,
    /// Forget everything, and serve this term. A standby's shards have an empty one.
    Term(Term),
    News(News),
    /// Acknowledge nothing more to the active server.
    StopFollowing(Life),
}

pub enum ToWriter {
    Write(Record),
    /// A client has proved this epoch's record old (R8). Write this one, and have a new term begin.
    Disproved(Epoch, Record),
    /// The control thread no longer serves this epoch.
    Resign(Epoch),
    /// Become the active server with this table, if the record still names this standby (R7).
    TakeOver(Life, Arc<PassedTable>),
}

/// A connection that has been let in, on its way to a shard.
pub struct Handover {
    /// If it is an operator's.
    pub from: Option<Origin>,
    pub received: Vec<u8>,
    pub unsent: Vec<u8>,
    pub tunnel: Option<Box<Tunnel>>,
}

/// To be carried out in order, so that a shard hears of a session before it meets it.
pub enum FromControl {
    ToWriter(ToWriter),
    ToEveryShard(ToShard),
    /// Move this connection to the shard with this index.
    HandOver(PeerId, usize, Handover),
    /// Start connecting to the active server, and have this thread say the hello there. If that
    /// fails, nothing need be said.
    Dial(SocketAddr, Route, Hello),
    /// It serves no more. The shards' locks are to be saved with this stamp, unless they have gone
    /// to a standby or there are none.
    Stopped(Option<(SpaceName, Stamp)>),
}
