//! The systems, as processes on the server's core.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heirlock_harness::etcd::{Member, member};
use heirlock_harness::{Process, command, eventually, free_addresses, heirlock, under};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid, waitid};
use tempfile::TempDir;

use crate::dialect::{Echo, Heirlock, Postgres, Redis};
use crate::drive::{self, Load, Outcome};
use crate::{SERVER_CORE, etcd};

#[derive(Clone, Copy, PartialEq)]
pub enum System {
    Floor,
    Heirlock,
    HeirlockAsleep,
    Redis,
    RedisSafe,
    Postgres,
    Etcd,
}

impl System {
    pub const PEERS: [Self; 4] = [Self::Redis, Self::RedisSafe, Self::Postgres, Self::Etcd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Floor => "echo (the floor)",
            Self::Heirlock => "Heirlock",
            Self::HeirlockAsleep => "Heirlock, --spin 0",
            Self::Redis => "Redis, SET + DEL",
            Self::RedisSafe => "Redis, safe release",
            Self::Postgres => "PostgreSQL",
            Self::Etcd => "etcd",
        }
    }

    fn command(self, [address, spare]: [SocketAddr; 2], data: &Path) -> Result<Command> {
        let (host, port) = (address.ip(), address.port());
        let command = match self {
            Self::Floor => command(std::env::current_exe()?, &format!("--floor {port}")),
            Self::Heirlock => heirlock(&format!("serve --listen {address} --state-dir .")),
            Self::HeirlockAsleep => {
                heirlock(&format!("serve --listen {address} --state-dir . --spin 0"))
            }
            Self::Redis | Self::RedisSafe => {
                let mut redis = command("redis-server", &format!("--bind {host} --port {port}"));
                redis.args(["--appendonly", "no", "--save", ""]);
                redis
            }
            Self::Postgres => {
                let initdb = command("initdb", "-U compare -A trust -N db");
                Process::run(&mut self.confine(&initdb, data)).succeeds();
                command(
                    "postgres",
                    &format!("-D db -h {host} -p {port} -c unix_socket_directories="),
                )
            }
            Self::Etcd => {
                let [client_url, peer_url] = [address, spare].map(|it| format!("http://{it}"));
                member(&[Member { client_url, peer_url }], 0, "")
            }
        };
        Ok(self.confine(&command, data))
    }

    /// On the server's core, and never outliving this process.
    fn confine(self, command: &Command, directory: &Path) -> Command {
        let user =
            if self == Self::Postgres && geteuid().is_root() { "--reuid nobody" } else { "" };
        let wrapper = format!("setpriv {user} --pdeathsig KILL taskset -c {SERVER_CORE}");
        let mut command = under(&Vec::from_iter(wrapper.split_whitespace()), command);
        command.current_dir(directory);
        command
    }
}

/// It is stopped except [`during`](Self::during) a measurement, so it disturbs no other.
pub struct Server {
    pub system: System,
    pub address: SocketAddr,
    pub process: Process,
    data: TempDir,
}

impl Server {
    pub fn start(system: System) -> Result<Self> {
        Self::start_with(system, &[])
    }

    pub fn start_with(system: System, flags: &[&str]) -> Result<Self> {
        let (addresses, data) = (free_addresses(Ipv4Addr::LOCALHOST.into()), TempDir::new()?);
        fs::set_permissions(&data, fs::Permissions::from_mode(0o777))?;
        let process = Process::spawn(system.command(addresses, data.path())?.args(flags));
        let mut server = Self { system, address: addresses[0], process, data };
        eventually(|| {
            if server.process.status().is_some() {
                panic!("{} did not start: {:#?}", system.name(), server.process.wait());
            }
            match server.drive(Load::closed((1, 1), Duration::ZERO)) {
                // A standby lets no session in.
                Err(error) if !server.process.read_stderr().contains("standing by") => {
                    Err(format!("{}: {error}", system.name()))
                }
                _ => Ok(()),
            }
        });
        server.process.signal(Signal::STOP);
        Ok(server)
    }

    pub fn during<T>(&self, measure: impl FnOnce() -> Result<T>) -> Result<T> {
        self.process.signal(Signal::CONT);
        let outcome = measure().context(self.system.name());
        if self.system == System::Postgres {
            // Its processes, one for each connection, would exit during the next measurement.
            std::thread::sleep(Duration::from_millis(250));
        }
        self.process.signal(Signal::STOP);
        outcome
    }

    pub fn idle(&self, time: Duration) {
        self.process.signal(Signal::CONT);
        std::thread::sleep(time);
        self.process.signal(Signal::STOP);
    }

    pub fn measure(&self, load: Load) -> Result<Outcome> {
        self.during(|| self.drive(load))
    }

    /// A command of `heirlock` that prints JSON. It inherits the generator's core.
    pub fn command(&self, words: &str) -> Command {
        heirlock(&format!("{words} --json --server {}", self.address))
    }

    /// The report of `heirlock bench`.
    pub fn bench(&self, flags: &str) -> Result<serde_json::Value> {
        let mut command = self.command(&format!("bench {flags}"));
        let output = self.during(|| Ok(command.output()?))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    pub fn record(&self) -> Result<Vec<u8>> {
        Ok(fs::read(self.data.path().join("record"))?)
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.process.id()))?;
        let kibibytes = rollup.split_whitespace().skip_while(|&word| word != "Rss:").nth(1);
        Ok(kibibytes.context("no Rss")?.parse::<f64>()? * 1024.0)
    }

    /// For use [`during`](Self::during) a measurement.
    pub fn drive(&self, load: Load) -> Result<Outcome> {
        match self.system {
            System::Floor => drive::run::<Echo>(self.address, load),
            System::Heirlock | System::HeirlockAsleep => drive::run::<Heirlock>(self.address, load),
            System::Redis => drive::run::<Redis<false>>(self.address, load),
            System::RedisSafe => drive::run::<Redis<true>>(self.address, load),
            System::Postgres => drive::run::<Postgres>(self.address, load),
            System::Etcd => etcd::run(self.address, load),
        }
    }

    /// It is reaped only when it is dropped, so its id stays its own.
    pub fn await_exit(&self) -> Result<()> {
        waitid(
            WaitId::Pid(Pid::from_raw(self.process.id() as i32).context("it has no id")?),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )?;
        Ok(())
    }
}

impl Drop for Server {
    /// PostgreSQL has children and shared memory to clear away.
    fn drop(&mut self) {
        if self.system == System::Postgres && self.process.status().is_none() {
            self.process.signal(Signal::QUIT);
            self.process.end_with(Signal::CONT);
        }
    }
}
