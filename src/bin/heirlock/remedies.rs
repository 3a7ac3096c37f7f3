//! What to do about `limit`, since the server does not say which one it has reached.

use heirlock::internals::wire::Fault;
use heirlock::{Error, Refusal};

const FOR_REQUESTS: &str = "the server may be at its --max-memory, --max-locks or \
    --max-waiting; `heirlock status` shows what is in use, so free some, or raise the limit";
pub const FOR_SESSIONS: &str = "the server has too many sessions, failures or open files; see \
    `heirlock status` and `heirlock recovery list`, or raise the server's `ulimit -n`";
const FOR_OPERATORS: &str = "end some operators' commands, such as `heirlock top`, or raise the \
    server's `ulimit -n`";

/// The reason why a request was refused, and its remedy if it has one.
pub fn with_remedy(reason: Refusal) -> String {
    match reason {
        Refusal::Limit => format!("{reason}; {FOR_REQUESTS}"),
        _ => reason.to_string(),
    }
}

/// The error, and its remedy if it is that the server had no room for a connection.
pub fn explain(error: &anyhow::Error) -> String {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Error::Refused(Refusal::Limit)), _) => format!("{error:#}; {FOR_SESSIONS}"),
        (_, Some(Fault::Limit)) => format!("{error:#}; {FOR_OPERATORS}"),
        _ => format!("{error:#}"),
    }
}
