//! The systems, as processes on the server's core.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heirlock_harness::etcd::{Member, member};
use heirlock_harness::{Binary, Process, command, eventually, free_addresses, under};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid, waitid};
use socket2::SockAddr;
use tempfile::TempDir;

use crate::dialect::{Echo, Encrypted, Heirlock, Postgres, Redis, Secrets};
use crate::drive::{self, Load, Outcome};
use crate::{SERVER_CORE, etcd};

/// The `heirlock` that is measured, if it is not the one that was built with this program.
pub static BINARY: OnceLock<Binary> = OnceLock::new();

pub const VALKEY: &str = "valkey-server";

fn heirlock(words: &str) -> Command {
    BINARY.get_or_init(Binary::built).command(words)
}

#[derive(Clone, Copy, PartialEq)]
pub enum System {
    Floor,
    Heirlock,
    HeirlockAsleep,
    HeirlockTls,
    Redis,
    RedisTls,
    RedisSafe,
    Valkey,
    Postgres,
    Etcd,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            Self::Floor => "echo (the floor)",
            Self::Heirlock => "Heirlock",
            Self::HeirlockAsleep => "Heirlock, --spin 0",
            Self::Redis => "Redis, SET + DEL",
            Self::HeirlockTls => "Heirlock, TLS",
            Self::RedisTls => "Redis, SET + DEL, TLS",
            Self::RedisSafe => "Redis, safe release",
            Self::Valkey => "Valkey, SET + DEL",
            Self::Postgres => "PostgreSQL",
            Self::Etcd => "etcd",
        }
    }

    fn command(
        self,
        [address, spare]: [SocketAddr; 2],
        unix_socket: Option<&Path>,
        data: &Path,
    ) -> Result<Command> {
        let (host, port) = (address.ip(), address.port());
        let command = match self {
            Self::Floor => {
                let mut floor = command(std::env::current_exe()?, "--floor");
                floor.arg(unix_socket.map_or(address.to_string().into(), Path::to_path_buf));
                floor
            }
            Self::Heirlock | Self::HeirlockAsleep => {
                let spin = if self == Self::HeirlockAsleep { "--spin 0" } else { "" };
                let mut serve = heirlock(&format!("serve --listen {address} --state-dir . {spin}"));
                if let Some(path) = unix_socket {
                    serve.arg("--unix-listen").arg(path);
                }
                serve
            }
            Self::Redis | Self::RedisSafe | Self::Valkey => {
                let program = if self == Self::Valkey { VALKEY } else { "redis-server" };
                let mut redis = command(program, &format!("--bind {host} --port {port}"));
                redis.args(["--appendonly", "no", "--save", ""]);
                redis
            }
            Self::HeirlockTls => {
                let mut serve = heirlock(&format!("serve --listen {address} --state-dir ."));
                serve.arg("--key-file").arg(Secrets::path("cluster.key")?);
                serve
            }
            Self::RedisTls => {
                let words =
                    format!("--bind {host} --port 0 --tls-port {port} --tls-auth-clients no");
                let mut redis = command("redis-server", &words);
                redis.args(["--appendonly", "no", "--save", ""]);
                redis.arg("--tls-cert-file").arg(Secrets::path("redis.crt")?);
                redis.arg("--tls-key-file").arg(Secrets::path("redis.key")?);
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
    /// Where the generators connect: `address`, or a Unix socket.
    pub socket: SockAddr,
    pub process: Process,
    command: Command,
    data: TempDir,
}

impl Server {
    pub fn start(system: System) -> Result<Self> {
        Self::start_with(system, &[])
    }

    pub fn start_with(system: System, flags: &[&str]) -> Result<Self> {
        Self::launch(system, flags, false)
    }

    /// For servers that must hear from each other, and so cannot be stopped in between.
    pub fn start_running(system: System, flags: &[&str]) -> Result<Self> {
        Self::start_with(system, flags).inspect(|it| it.process.signal(Signal::CONT))
    }

    /// For Heirlock and the floor.
    pub fn start_on_unix_socket(system: System) -> Result<Self> {
        Self::launch(system, &[], true)
    }

    fn launch(system: System, flags: &[&str], is_unix: bool) -> Result<Self> {
        let (addresses, data) = (free_addresses(Ipv4Addr::LOCALHOST.into()), TempDir::new()?);
        fs::set_permissions(&data, fs::Permissions::from_mode(0o777))?;
        let path = is_unix.then(|| data.path().join("socket"));
        let socket = path.as_ref().map_or(Ok(addresses[0].into()), SockAddr::unix)?;
        let mut command = system.command(addresses, path.as_deref(), data.path())?;
        let process = Process::spawn(command.args(flags));
        let mut server = Self { system, address: addresses[0], socket, process, command, data };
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

    /// Starts it again as soon as it has ended, and leaves it running once it says that it listens.
    pub fn restart(&mut self) -> Result<()> {
        self.await_exit()?;
        self.process = Process::spawn(&mut self.command);
        self.process.listening_on();
        Ok(())
    }

    /// For etcd.
    pub fn http_url(&self) -> String {
        format!("http://{}", self.address)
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

    /// The one row that such a command prints. For use [`during`](Self::during) a measurement.
    pub fn ask(&self, words: &str) -> Result<serde_json::Value> {
        let output = self.command(words).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// The report of `heirlock bench`.
    pub fn bench(&self, flags: &str) -> Result<serde_json::Value> {
        self.during(|| self.ask(&format!("bench {flags}")))
    }

    /// The CPU time that the first shard's thread has taken, system calls included.
    pub fn shard_seconds(&self) -> Result<f64> {
        let is_shard = |it: &PathBuf| fs::read(it.join("comm")).is_ok_and(|it| it == b"shard-0\n");
        seconds_of(&self.threads()?.find(is_shard).context("there is no shard")?)
    }

    /// The same for all of its threads.
    pub fn cpu_seconds(&self) -> Result<f64> {
        self.threads()?.map(|thread| seconds_of(&thread)).sum()
    }

    fn threads(&self) -> Result<impl Iterator<Item = PathBuf>> {
        Ok(fs::read_dir(format!("/proc/{}/task", self.process.id()))?.flatten().map(|it| it.path()))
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
            System::Floor => drive::run::<Echo>(&self.socket, load),
            System::Heirlock | System::HeirlockAsleep => drive::run::<Heirlock>(&self.socket, load),
            System::Redis | System::Valkey => drive::run::<Redis<false>>(&self.socket, load),
            System::HeirlockTls => drive::run::<Encrypted<Heirlock>>(&self.socket, load),
            System::RedisTls => drive::run::<Encrypted<Redis<false>>>(&self.socket, load),
            System::RedisSafe => drive::run::<Redis<true>>(&self.socket, load),
            System::Postgres => drive::run::<Postgres>(&self.socket, load),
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

fn seconds_of(thread: &Path) -> Result<f64> {
    let figures = fs::read_to_string(thread.join("schedstat"))?;
    Ok(figures.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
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
