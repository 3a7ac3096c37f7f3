//! The course of a run, whatever its scenario: faults one after another, and then a verdict.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

/// What every scenario's servers get. With no limit to the period, a slow machine cannot make a
/// backup late.
pub const SERVER_FLAGS: &str = "--spin 0s --recovery-period unlimited";

/// A healthy cluster under load.
pub trait Scenario {
    type Fault: Display;

    /// Returns once the fault is undone, and the cluster can take another.
    fn inflict(&mut self, fault: &Self::Fault);

    /// The checks that follow the last fault.
    fn finish(&mut self) {}

    /// Checks what the clients have recorded. This comes after a failure too, and may say why.
    fn check_records(&mut self) {}

    /// A few figures for the report.
    fn progress(&self) -> String;
}

pub fn run<S: Scenario>(mut scenario: S, schedule: Vec<S::Fault>) {
    let began = Instant::now();
    let progress = |it: &S| format!("{}s, {}", began.elapsed().as_secs(), it.progress());
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        for (number, fault) in (1..).zip(&schedule) {
            println!("fault {number}/{} ({}): {fault}", schedule.len(), progress(&scenario));
            scenario.inflict(fault);
        }
        scenario.finish();
    }));
    scenario.check_records();
    outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
    println!("passed ({})", progress(&scenario));
}
