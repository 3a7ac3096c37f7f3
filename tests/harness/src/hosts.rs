//! A mount namespace with an `/etc/hosts` of its own. No query leaves it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::{Binary, Process, command};

/// All of `/etc` is replaced, so that the file can be too.
const SCRIPT: &str = r#"mount --bind "$0" /etc; echo ready; read -r _"#;
const INSIDE: &str = "E2E_PRIVATE_ETC";

pub struct Hosts {
    etc: PathBuf,
    /// Unless this process is inside.
    keeper: Option<(Process, TempDir)>,
}

impl Hosts {
    /// With no name in it.
    pub fn empty() -> Self {
        let etc = TempDir::new().unwrap();
        let files =
            [("nsswitch.conf", "hosts: files\n"), ("host.conf", "multi on\n"), ("hosts", "")];
        files.iter().for_each(|(name, text)| fs::write(etc.path().join(name), text).unwrap());
        let mut unshare = command("unshare", "--map-root-user --mount sh -ec");
        let mut keeper = Process::spawn(unshare.arg(SCRIPT).arg(etc.path()));
        assert_eq!(keeper.next_line().as_deref(), Some("ready"));
        Self { etc: etc.path().into(), keeper: Some((keeper, etc)) }
    }

    /// Runs the calling test again, alone in a process that is inside, and there runs `body`.
    pub fn around_this_test(body: impl FnOnce(Self)) {
        if let Some(etc) = env::var_os(INSIDE) {
            return body(Self { etc: etc.into(), keeper: None });
        }
        let (hosts, this) = (Self::empty(), Binary::at(env::current_exe().unwrap()));
        let words = format!("--exact {}", thread::current().name().unwrap());
        let outcome = Process::run(hosts.enter(this).command(&words).env(INSIDE, &hosts.etc));
        assert!(outcome.succeeds().lines.iter().any(|line| line.contains(" 1 passed")));
    }

    /// The same program, run inside. It keeps its process id.
    pub fn enter(&self, binary: Binary) -> Binary {
        let (keeper, _) = self.keeper.as_ref().expect("this process is outside");
        let id = keeper.id();
        binary.under(&format!("nsenter --target {id} --user --mount --preserve-credentials"))
    }

    /// These are all the names from now on.
    pub fn set(&self, names: &[(&str, IpAddr)]) {
        assert!(names.iter().all(|(_, address)| address.is_loopback()));
        let lines = names.iter().map(|(name, address)| format!("{address} {name}\n"));
        fs::write(self.etc.join("next"), String::from_iter(lines)).unwrap();
        fs::rename(self.etc.join("next"), self.etc.join("hosts")).unwrap();
    }

    /// A look-up that starts before the next [`set`](Self::set) never ends.
    pub fn hang(&self) {
        Process::run(command("mkfifo", "").arg(self.etc.join("next"))).succeeds();
        fs::rename(self.etc.join("next"), self.etc.join("hosts")).unwrap();
    }
}
