//! Which `heirlock` a process runs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Clone, Debug)]
pub struct Binary(PathBuf);

impl Binary {
    /// The one that cargo built together with the running test or program.
    pub fn built() -> Self {
        let program = env::current_exe().unwrap();
        let directory = program.ancestors().skip(1).find(|it| !it.ends_with("deps"));
        Self::at(directory.unwrap().join("heirlock"))
    }

    #[track_caller]
    pub fn at(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self(path.canonicalize().unwrap_or_else(|error| panic!("{}: {error}", path.display())))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// With these words for arguments, and no settings from the developer's environment.
    pub fn command(&self, words: &str) -> Command {
        let mut command = crate::command(&self.0, words);
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("HEIRLOCK_") {
                command.env_remove(name);
            }
        }
        command
    }
}

pub fn heirlock(words: &str) -> Command {
    Binary::built().command(words)
}
