//! Which `heirlock` a process runs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Clone, Debug)]
pub struct Binary {
    path: PathBuf,
    wrapper: Vec<String>,
}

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
        let path =
            path.canonicalize().unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        Self { path, wrapper: Vec::new() }
    }

    /// The same, run through a wrapper such as `prlimit`.
    pub fn under(self, wrapper: &str) -> Self {
        Self { wrapper: wrapper.split_whitespace().map(Into::into).collect(), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// With these words for arguments, and no settings from the developer's environment.
    pub fn command(&self, words: &str) -> Command {
        let mut command = crate::command(&self.path, words);
        if !self.wrapper.is_empty() {
            command = crate::under(&Vec::from_iter(self.wrapper.iter().map(|it| &**it)), &command);
        }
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
