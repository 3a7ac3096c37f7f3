//! The shared `Client`, against a server in this process.

mod backup;
mod caching;
mod closing;
mod flushing;
mod futures;
mod jeopardy;
mod locking;
mod stress;
mod support;
mod unrecovered;
