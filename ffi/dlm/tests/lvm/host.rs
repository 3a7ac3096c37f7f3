//! A host is a mount namespace with its own `/run`, an agent and `lvmlockd`. All share one kernel,
//! and so see each other's active volumes.

use std::process::Command;
use std::sync::Once;

use heirlock_harness::{Outcome, Process, command, heirlock, stand_in, under, wait_until};
use rustix::process::Signal;

/// There is no udev or dmeventd, and only the one disk.
const LVM_CONF: &str = r#"
    global { use_lvmlockd = 1 }
    activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }
    devices { obtain_device_list_from_udev = 0 filter = [ "a|^/dev/loop|", "r|.*|" ] }
    backup { backup = 0 archive = 0 }
"#;

pub struct Host {
    pub agent: Process,
    pub lvmlockd: Process,
    agent_flags: String,
    namespace: Process,
}

/// The guest throws its writes away.
fn install() {
    static ONCE: Once = Once::new();
    assert!(std::env::var_os("SOFT_ROCE_FAR").is_some(), "use scripts/test-lvm");
    ONCE.call_once(|| {
        Process::run(command("./install", "").arg(stand_in())).succeeds();
        std::fs::write("/etc/lvm/lvm.conf", LVM_CONF).unwrap();
    });
}

fn within(namespace: &Process, inner: &Command) -> Command {
    under(&["nsenter", "--mount", "--target", &namespace.id().to_string()], inner)
}

/// As systemd would, by the drop-in.
fn start_lvmlockd(namespace: &Process) -> Process {
    let unit = std::fs::read_to_string("/usr/share/heirlock/lvmlockd.conf").unwrap();
    let setting = |name| unit.lines().rev().find_map(|line| line.strip_prefix(name)).unwrap();
    let script = format!(
        "mount --bind --read-only {} && exec env {} {}",
        setting("BindReadOnlyPaths=").replace(':', " "),
        setting("Environment="),
        setting("ExecStart="),
    );
    let mut lvmlockd =
        Process::spawn(within(namespace, &command("unshare", "--mount sh -c")).arg(script));
    wait_until("lvmlockd to answer", || {
        assert_eq!(lvmlockd.status(), None);
        Process::run(&mut within(namespace, &command("lvmlockctl", "--info"))).status.success()
    });
    lvmlockd
}

fn start_agent(namespace: &Process, flags: &str) -> Process {
    let mut agent = Process::spawn(&mut within(namespace, &heirlock(&format!("agent {flags}"))));
    agent.listening_on();
    agent
}

impl Host {
    pub fn start(agent_flags: &str) -> Self {
        install();
        let script = "mount -t tmpfs run /run && mkdir -p /run/lvm /run/lock && echo && exec cat";
        let mut namespace = Process::spawn(command("unshare", "--mount sh -c").arg(script));
        namespace.next_line().unwrap();
        let agent = start_agent(&namespace, agent_flags);
        Self {
            agent,
            lvmlockd: start_lvmlockd(&namespace),
            agent_flags: agent_flags.into(),
            namespace,
        }
    }

    #[track_caller]
    pub fn lvm(&self, words: &str) -> Outcome {
        Process::run(&mut within(&self.namespace, &command("lvm", words)))
    }

    pub fn restart_lvmlockd(&mut self) {
        self.lvmlockd = start_lvmlockd(&self.namespace);
    }

    pub fn kill_and_restart_agent(&mut self) {
        self.agent.end_with(Signal::KILL);
        self.agent = start_agent(&self.namespace, &self.agent_flags);
    }
}
