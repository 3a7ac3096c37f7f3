//! Flags and value forms that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use heirlock::internals::auth::{Scope, keys_with, keys_within};
use heirlock::internals::model::SpaceName;
use heirlock::{Config, Error, Keys};

/// Flags that may stand before or after the command.
#[derive(clap::Args)]
#[command(next_help_heading = "Shared options")]
pub struct Shared {
    /// The lock server: tcp://HOST:PORT, rdma://HOST:PORT, unix://PATH or HOST:PORT. Several are
    /// tried in turn
    #[arg(long, global = true, env = "HEIRLOCK_SERVER", value_name = "URL[,URL…]")]
    #[arg(default_value = "tcp://127.0.0.1:7420")]
    pub server: String,

    /// The space to use, which is a cluster of its own on the same servers
    #[arg(
        long,
        global = true,
        env = "HEIRLOCK_SPACE",
        value_name = "NAME",
        default_value = "default"
    )]
    pub space: SpaceName,

    /// The keys to use, from `heirlock keygen`
    #[arg(long, global = true, env = "HEIRLOCK_KEY_FILE", value_name = "FILE")]
    pub key_file: Option<PathBuf>,

    #[command(flatten)]
    pub encryption: super::encryption::Flags,

    /// Use only servers of this cluster, by the id that `heirlock status` shows
    #[arg(long, global = true, env = "HEIRLOCK_CLUSTER", value_name = "ID", value_parser = cluster)]
    pub cluster: Option<u128>,

    /// Print one JSON object per line
    #[arg(long, global = true)]
    pub json: bool,
}

impl Shared {
    /// The terms that every session of a command starts from.
    pub fn config(&self) -> Result<Config, Error> {
        let config = self
            .cluster
            .into_iter()
            .fold(Config::new(&self.server).space(self.space.as_str()), Config::cluster);
        let config = config.encryption(self.encryption.choice()?);
        Ok(self.keys()?.into_iter().fold(config, Config::keys))
    }

    pub fn keys(&self) -> Result<Option<Keys>, Error> {
        self.keys_in(self.space)
    }

    pub fn keys_in(&self, space: SpaceName) -> Result<Option<Keys>, Error> {
        let encryption = self.encryption.choice()?;
        encryption.check(self.key_file.is_some()).map_err(Error::Config)?;
        Ok(self
            .key_file
            .as_ref()
            .map(Keys::from_file)
            .transpose()?
            .map(|it| keys_with(keys_within(&it, space), encryption)))
    }

    /// The keys, which must include one for `scope` if there are any.
    pub fn keys_for(&self, scope: Scope) -> Result<Option<Keys>, Error> {
        let keys = self.keys()?;
        keys.iter().try_for_each(|keys| scope.check(keys)).map_err(Error::Config)?;
        Ok(keys)
    }
}

/// Reads `500ms`, `8s`, `2m` and the like.
pub fn duration(text: &str) -> Result<Duration, String> {
    if text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M would be months; write minutes as 8m, and months as 8months".into());
    }
    humantime::parse_duration(text).map_err(|error| format!("{error}; write it as 500ms, 8s or 2m"))
}

fn cluster(text: &str) -> Result<u128, String> {
    let digits = Some(text.trim()).filter(|it| it.len() == 32 && !it.starts_with('+'));
    let id = digits.and_then(|it| u128::from_str_radix(it, 16).ok()).filter(|&it| it != 0);
    id.ok_or("write the 32 hexadecimal digits that `heirlock status` shows".into())
}

/// Reads `4096`, `64KiB`, `256M` and the like, in powers of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text);
    parsed.map_err(|error| format!("{error}; write it as 4096, 64KiB or 256M"))
}

pub fn state_dir(named: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let usual = || Some(dirs::state_dir()?.join("heirlock"));
    named.or_else(usual).context("there is no home directory; name a --state-dir")
}
