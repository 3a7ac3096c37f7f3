//! Real sessions on a real server.

use std::time::Duration;

use heirlock::server::{Server, ServerConfig};
use heirlock::{Config, Connection, Event, LockId, Mode, Release, Request};

use crate::{Action, Answer, Answers, Manager, SESSIONS};

/// Asking for it is a barrier: with one shard, the grant follows all that was due before.
const BARRIER: LockId = LockId::pair(1, 0);

pub struct Sessions {
    connections: [Connection; SESSIONS],
    _server: Server,
}

impl Sessions {
    pub fn connect() -> Self {
        let server = Server::start(ServerConfig::new().shards(1).spin(Duration::ZERO)).unwrap();
        let config = Config::new(server.url()).lease(Duration::from_secs(60));
        let connections = std::array::from_fn(|_| Connection::connect(config.clone()).unwrap());
        Self { connections, _server: server }
    }

    fn drain(&mut self, session: usize) -> Option<Answer> {
        let (connection, mut answer) = (&mut self.connections[session], None);
        connection.acquire(BARRIER, Mode::Null).unwrap();
        loop {
            match connection.next_event() {
                None => connection.poll(None).unwrap(),
                Some(Event::Granted { grant, .. }) if grant.lock == BARRIER => return answer,
                Some(Event::Granted { grant, .. }) => {
                    answer = Some(Answer::Granted(grant.mode, grant.value.unwrap_or_default()));
                }
                Some(Event::Refused { reason, .. }) => answer = Some(Answer::Refused(reason)),
                Some(Event::Ready { .. } | Event::Recall { .. }) => {}
                Some(other) => panic!("{other:?}"),
            }
        }
    }
}

impl Manager for Sessions {
    fn act(&mut self, lock: u64, session: usize, action: Action) -> Answers {
        let (connection, lock) = (&mut self.connections[session], LockId::from(lock));
        match action {
            Action::Ask { mode, nowait } => {
                let request = Request::new(mode).with_value();
                connection.acquire(lock, if nowait { request.nowait() } else { request }).unwrap();
            }
            Action::Lower { keep, value } => {
                let how = value.map_or(Release::new(), |value| Release::new().value(value));
                match keep {
                    Some(mode) => connection.downgrade(lock, mode, how).unwrap(),
                    None => connection.release(lock, how).unwrap(),
                }
            }
            Action::Cancel => assert!(connection.cancel(lock)),
        }
        let own = self.drain(session);
        std::array::from_fn(|other| if other == session { own } else { self.drain(other) })
    }
}
