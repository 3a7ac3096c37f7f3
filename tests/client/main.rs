//! The shared `Client`, against a server in this process.

mod backup;
mod caching;
mod closing;
mod deadlines;
mod flushing;
mod futures;
mod jeopardy;
mod kernel;
mod locking;
mod lowering;
mod members;
mod ranges;
mod recalls;
mod several;
mod spaces;
mod stress;
mod support;
mod unrecovered;
