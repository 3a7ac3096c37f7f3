//! The flags that say where etcd is, and `heirlock migrate`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use heirlock::server::{self, EtcdConfig};

use super::options;

#[derive(clap::Args)]
#[command(next_help_heading = "etcd")]
pub struct Flags {
    /// Keep the record in etcd, and let it elect one of several servers
    #[arg(long, env = "HEIRLOCK_ETCD", value_name = "URL[,URL…]")]
    etcd: Option<String>,

    /// What this cluster's keys start with [default: /heirlock]
    #[arg(long, env = "HEIRLOCK_ETCD_PREFIX", value_name = "PREFIX", requires = "etcd")]
    etcd_prefix: Option<String>,

    /// How long a dead server stays the active one [default: 5s]
    #[arg(long, env = "HEIRLOCK_ETCD_LEASE", value_name = "DURATION", requires = "etcd")]
    #[arg(value_parser = options::duration)]
    etcd_lease: Option<Duration>,

    /// The certificates to trust, in PEM [default: the system's]
    #[arg(long, env = "HEIRLOCK_ETCD_CACERT", value_name = "FILE", requires = "etcd")]
    etcd_cacert: Option<PathBuf>,

    /// The certificate to present, in PEM
    #[arg(long, env = "HEIRLOCK_ETCD_CERT", value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, env = "HEIRLOCK_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,

    /// The user to log in as
    #[arg(long, env = "HEIRLOCK_ETCD_USER", value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,

    /// A file whose first line is that user's password
    #[arg(long, env = "HEIRLOCK_ETCD_PASSWORD_FILE", value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,

    /// etcd's --quota-backend-bytes, to warn against [default: what etcd says, or 2GiB]
    #[arg(long, env = "HEIRLOCK_ETCD_QUOTA", value_name = "BYTES", requires = "etcd")]
    #[arg(value_parser = options::size)]
    etcd_quota: Option<u64>,
}

impl Flags {
    pub fn into_config(self) -> Option<EtcdConfig> {
        let mut config = EtcdConfig::new(&self.etcd?);
        if let Some(prefix) = self.etcd_prefix {
            config = config.prefix(prefix);
        }
        if let Some(lease) = self.etcd_lease {
            config = config.lease(lease);
        }
        if let Some(file) = self.etcd_cacert {
            config = config.ca_certificate(file);
        }
        if let Some((certificate, key)) = self.etcd_cert.zip(self.etcd_key) {
            config = config.client_certificate(certificate, key);
        }
        if let Some((user, file)) = self.etcd_user.zip(self.etcd_password_file) {
            config = config.user_with_password_file(user, file);
        }
        if let Some(bytes) = self.etcd_quota {
            config = config.quota(bytes);
        }
        Some(config)
    }
}

#[derive(clap::Args)]
#[command(mut_arg("etcd", |flag| flag.required(true).help("The etcd to move it to")))]
pub struct MigrateArgs {
    /// Where the stopped server has its record [default: as for serve]
    #[arg(long, env = "HEIRLOCK_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    #[command(flatten)]
    etcd: Flags,
}

pub fn migrate(args: MigrateArgs) -> anyhow::Result<()> {
    let config = args.etcd.into_config().expect("clap requires it");
    server::move_to_etcd(&options::state_dir(args.state_dir)?, &config)?;
    Ok(writeln!(io::stderr(), "The record is in etcd. Start the servers with --etcd.")?)
}
