//! The systems, as processes on the server's core.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid, kill_process, waitid};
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

    fn command(self, port: u16, data: &Path) -> Result<Command> {
        let (program, words) = match self {
            Self::Floor => (std::env::current_exe()?, format!("--floor {port}")),
            Self::Heirlock | Self::HeirlockAsleep => {
                let spin = if self == Self::Heirlock { "" } else { "--spin 0" };
                (heirlock()?, format!("serve --listen 127.0.0.1:{port} --state-dir . {spin}"))
            }
            Self::Redis | Self::RedisSafe => (
                "redis-server".into(),
                format!("--bind 127.0.0.1 --port {port} --appendonly no --save"),
            ),
            Self::Postgres => {
                let made = confined(Path::new("initdb"), data, true)
                    .args(["-U", "compare", "-A", "trust", "-N", "db"])
                    .output()?;
                ensure!(
                    made.status.success(),
                    "is postgresql installed? {}",
                    String::from_utf8_lossy(&made.stderr)
                );
                (
                    "postgres".into(),
                    format!("-D db -h 127.0.0.1 -p {port} -c unix_socket_directories="),
                )
            }
            Self::Etcd => {
                let [clients, peers] =
                    [port, free_port()?].map(|it| format!("http://127.0.0.1:{it}"));
                let words = format!(
                    "--listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
                     --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
                );
                ("etcd".into(), words)
            }
        };
        let mut command = confined(&program, data, self == Self::Postgres);
        command.args(words.split_whitespace());
        command.args(matches!(self, Self::Redis | Self::RedisSafe).then_some(""));
        Ok(command)
    }
}

fn heirlock() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("heirlock"))
}

/// On the server's core, and never outliving this process.
fn confined(program: &Path, directory: &Path, avoids_root: bool) -> Command {
    let mut command = Command::new("setpriv");
    if avoids_root && geteuid().is_root() {
        command.args(["--reuid", "nobody"]);
    }
    command.args(["--pdeathsig", "KILL", "taskset", "-c", &SERVER_CORE.to_string()]);
    command.arg(program).current_dir(directory);
    command
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// It is stopped except [`during`](Self::during) a measurement, so it disturbs no other.
pub struct Server {
    pub system: System,
    pub address: SocketAddr,
    child: Child,
    data: TempDir,
}

impl Server {
    pub fn start(system: System) -> Result<Self> {
        Self::start_with(system, &[])
    }

    pub fn start_with(system: System, flags: &[&str]) -> Result<Self> {
        let (port, data) = (free_port()?, TempDir::new()?);
        fs::set_permissions(&data, fs::Permissions::from_mode(0o777))?;
        let log = File::create(data.path().join("log"))?;
        let mut command = system.command(port, data.path())?;
        let child = command.args(flags).stdout(log.try_clone()?).stderr(log).spawn()?;
        let mut server = Self { system, address: (Ipv4Addr::LOCALHOST, port).into(), child, data };

        let give_up_at = Instant::now() + Duration::from_secs(20);
        let only_connect = Load::closed((1, 1), Duration::ZERO);
        // A standby lets no session in.
        let is_standby = |server: &Self| server.log().is_ok_and(|log| log.contains("standing by"));
        while let Err(error) = server.drive(only_connect)
            && !is_standby(&server)
        {
            if server.child.try_wait()?.is_some() || Instant::now() > give_up_at {
                bail!(
                    "{} did not start ({error}); the peers are Debian's redis-server, postgresql and \
                     etcd-server. Its log:\n{}",
                    system.name(),
                    server.log()?
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        server.signal(Signal::STOP)?;
        Ok(server)
    }

    pub fn during<T>(&self, measure: impl FnOnce() -> Result<T>) -> Result<T> {
        self.signal(Signal::CONT)?;
        let outcome = measure().context(self.system.name());
        if self.system == System::Postgres {
            // Its processes, one for each connection, would exit during the next measurement.
            std::thread::sleep(Duration::from_millis(250));
        }
        self.signal(Signal::STOP)?;
        outcome
    }

    pub fn idle(&self, time: Duration) -> Result<()> {
        self.signal(Signal::CONT)?;
        std::thread::sleep(time);
        self.signal(Signal::STOP)
    }

    pub fn measure(&self, load: Load) -> Result<Outcome> {
        self.during(|| self.drive(load))
    }

    /// A command of `heirlock` that prints JSON. It inherits the generator's core.
    pub fn command(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(heirlock()?);
        command.args([name, "--json", "--server", &self.address.to_string()]);
        Ok(command)
    }

    /// The report of `heirlock bench`.
    pub fn bench(&self, flags: &str) -> Result<serde_json::Value> {
        let mut command = self.command("bench")?;
        let output = self.during(|| Ok(command.args(flags.split_whitespace()).output()?))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.data.path().join("log"))?)
    }

    pub fn record(&self) -> Result<Vec<u8>> {
        Ok(fs::read(self.data.path().join("record"))?)
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.id()))?;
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
            WaitId::Pid(Pid::from_child(&self.child)),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )?;
        Ok(())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // PostgreSQL has children and shared memory to clear away.
        let signal = if self.system == System::Postgres { Signal::QUIT } else { Signal::KILL };
        let _ = self.signal(signal).and(self.signal(Signal::CONT));
        let _ = self.child.wait();
    }
}
