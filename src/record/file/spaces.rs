//! The named spaces in a state directory. Each has a directory of its own, like the server's, and
//! exists for as long as that has the file `settings`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{FileStore, OpenError, read_file};
use crate::model::{SpaceName, SpaceSettings};

const SPACES: &str = "spaces";
const SETTINGS: &str = "settings";
/// What a space's directory is renamed to, so that it goes in one step. No space has this name.
const DELETED: &str = ".deleted";

pub struct StoredSpace {
    pub name: SpaceName,
    pub settings: SpaceSettings,
    pub directory: PathBuf,
}

impl StoredSpace {
    pub fn directory_of(state_dir: &Path, name: SpaceName) -> PathBuf {
        state_dir.join(SPACES).join(name.as_str())
    }

    pub fn all_in(state_dir: &Path) -> Result<Vec<Self>, OpenError> {
        let failed = |error| OpenError::Io(state_dir.join(SPACES), error);
        let entries = match fs::read_dir(state_dir.join(SPACES)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(failed)?,
        };
        let mut spaces = Vec::new();
        for entry in entries {
            let entry = entry.map_err(failed)?;
            let name = entry.file_name().to_string_lossy().parse::<SpaceName>();
            let (Ok(name), directory) = (name, entry.path()) else { continue };
            if let Some(json) = read_file(&directory, SETTINGS)?.filter(|_| !name.is_default()) {
                let unusable = |cause| OpenError::Settings(directory.join(SETTINGS), cause);
                let settings = SpaceSettings::from_json(&json).map_err(unusable)?;
                spaces.push(Self { name, settings, directory });
            }
        }
        Ok(spaces)
    }
}

impl FileStore {
    /// For a named space. The first call makes it exist.
    pub fn write_settings(&self, settings: SpaceSettings) -> io::Result<()> {
        self.put([(SETTINGS.into(), settings.to_json())])
    }

    /// For a named space. After an error it is still there.
    pub fn delete_space(&self) -> io::Result<()> {
        let grave = self.path.with_file_name(DELETED);
        if grave.exists() {
            fs::remove_dir_all(&grave)?;
        }
        fs::rename(&self.path, &grave)?;
        let spaces = grave.parent().expect("it is in the state directory");
        // It was empty, so at worst a crash brings an empty space back.
        if let Err(error) =
            File::open(spaces).and_then(|it| it.sync_all()).and(fs::remove_dir_all(&grave))
        {
            tracing::warn!(%error, directory = ?grave, "cannot remove a deleted space's files");
        }
        Ok(())
    }
}
