//! The session's standing, under loom.

use std::sync::Arc;

use loom::{model, thread};

use super::{Phase, Standing};
use crate::client::Error;
use crate::model::Time;

#[test]
fn standing_never_leaves_its_end() {
    model(|| {
        let standing = Arc::new(Standing::default());
        let driven = standing.clone();
        let driver = thread::spawn(move || {
            driven.set_phase(Phase::Open);
            driven.extend_lease(Time(9));
            driven.set_phase(Phase::Draining);
        });
        standing.end(Error::Lost);
        assert_eq!(standing.valid_until(), Time(0));
        driver.join().unwrap();
        standing.end(Error::Closed);
        assert!(matches!(standing.check_alive(), Err(Error::Lost)));
    });
}

#[test]
fn standing_never_reports_an_abandoned_session_as_closed() {
    model(|| {
        let standing = Arc::new(Standing::default());
        standing.set_phase(Phase::Abandoning);
        let driven = standing.clone();
        let driver = thread::spawn(move || driven.end(Error::Lost));
        assert!(matches!(standing.check_open(), Err(Error::Lost)));
        driver.join().unwrap();
    });
}
