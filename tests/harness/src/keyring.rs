//! Key files from `heirlock keygen`.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Binary, Process};

/// A directory with a cluster key in the file `cluster`.
pub struct Keyring(TempDir, Binary);

impl Keyring {
    #[expect(clippy::new_without_default, reason = "it runs a process")]
    pub fn new() -> Self {
        Self::made_by(&Binary::built())
    }

    pub fn made_by(binary: &Binary) -> Self {
        let ring = Self(TempDir::new().unwrap(), binary.clone());
        Process::run(binary.command("keygen --output").arg(ring.path("cluster"))).succeeds();
        ring
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn flag(&self, name: &str) -> String {
        format!("--key-file {}", self.path(name).display())
    }

    /// Writes the keys that `flags` name to a file, and gives the flag for that.
    #[track_caller]
    pub fn derive(&self, name: &str, flags: &str) -> String {
        let words = format!("keygen {} {flags}", self.flag("cluster"));
        self.write(name, &Process::run(&mut self.1.command(&words)).succeeds().lines.join("\r\n"))
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        std::fs::write(self.path(name), text).unwrap();
        self.flag(name)
    }
}
