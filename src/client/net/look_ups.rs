//! Looks names up, each on a thread of its own, since the resolver may take any time.

use std::sync::{Arc, OnceLock};
use std::{io, thread};

use super::resolve::look_up;
use crate::client::core::{LookedUp, Session};
use crate::doorbell::Doorbell;
use crate::signals::Blocked;

pub struct LookUps {
    /// It rings for each answer.
    pub bell: Doorbell,
    under_way: Vec<(String, Arc<OnceLock<LookedUp>>)>,
}

impl LookUps {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bell: Doorbell::new()?, under_way: Vec::new() })
    }

    /// Hands the session the answers that have come, and starts the look-ups that it wants.
    pub fn serve(&mut self, session: &mut Session) {
        self.under_way.retain(|(host, answer)| {
            answer.get().map(|answer| session.handle_look_up(host, answer.clone())).is_none()
        });
        while let Some(host) = session.take_wish_for_look_up() {
            let answer = Arc::new(OnceLock::new());
            self.under_way.push((host.clone(), answer.clone()));
            let bell = self.bell.clone();
            let reply = move |looked_up| {
                answer.get_or_init(|| looked_up);
                bell.ring();
            };
            let its_reply = reply.clone();
            // Nobody waits for the thread: a look-up cannot be stopped.
            let (thread, _signals) =
                (thread::Builder::new().name("heirlock-name".into()), Blocked::all());
            if let Err(error) = thread.spawn(move || its_reply(look_up(&host))) {
                reply(Err(format!("cannot start a thread for the look-up: {error}")));
            }
        }
    }
}
