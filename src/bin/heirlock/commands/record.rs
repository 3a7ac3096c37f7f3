//! `heirlock record`, which works on the record of a stopped server.

use std::io::{self, Write};
use std::path::PathBuf;

use heirlock::server;

use super::{etcd, options};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Declare that the record has been restored from a copy. Every session of every space fails
    #[command(mut_arg("etcd", |flag| flag.help("The etcd that has the record, in place of a file")))]
    Restored {
        /// Where the stopped server has its record [default: as for serve]
        #[arg(long, env = "HEIRLOCK_STATE_DIR", value_name = "DIR")]
        state_dir: Option<PathBuf>,

        #[command(flatten)]
        etcd: etcd::Flags,
    },
}

pub fn run(Action::Restored { state_dir, etcd }: Action) -> anyhow::Result<()> {
    let place = match etcd.into_config() {
        Some(etcd) => server::declare_restored_in_etcd(&etcd).map(|()| "etcd".into())?,
        None => {
            let directory = options::state_dir(state_dir)?;
            server::declare_restored(&directory).map(|()| format!("{directory:?}"))?
        }
    };
    Ok(writeln!(
        io::stderr(),
        "The record in {place} is declared restored. The next server fails every session, and \
         grants nothing for the longest lease allowed.\nThen check the data, and run `heirlock \
         recovery acknowledge --all`. Until then every grant says `suspect`."
    )?)
}
