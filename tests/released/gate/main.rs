//! A release's command against today's. `scripts/test-released` runs this once for each release.
//!
//! It asserts only what is promised. In particular, it never expects a restart to forget anything
//! that the server could have kept.

mod commands;
mod encryption;
mod flags;
mod keys;
mod metrics;
mod shape;
mod spaces;
mod upgrade;
mod volume;

use std::env;

use heirlock_harness::Binary;

fn released() -> Binary {
    Binary::at(from_script("RELEASED_BINARY"))
}

fn today() -> Binary {
    Binary::built()
}

fn from_script(variable: &str) -> String {
    env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; run scripts/test-released"))
}
