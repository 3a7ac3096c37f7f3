//! Holds a process to a share of a core, by a cgroup's CPU quota.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

const PERIOD: Duration = Duration::from_millis(20);

pub struct Share {
    group: PathBuf,
    process: String,
}

impl Share {
    /// It takes the right to make cgroups, which root has.
    pub fn impose(process: u32, share: f64) -> io::Result<Self> {
        let (quota, period) = (PERIOD.mul_f64(share).as_micros(), PERIOD.as_micros());
        let (root, settings) = match Path::new("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists() {
            true => (
                "/sys/fs/cgroup/cpu",
                vec![
                    ("cpu.cfs_period_us", period.to_string()),
                    ("cpu.cfs_quota_us", quota.to_string()),
                ],
            ),
            false => ("/sys/fs/cgroup", vec![("cpu.max", format!("{quota} {period}"))]),
        };
        let group = Path::new(root).join(format!("heirlock-compare-{process}"));
        fs::create_dir(&group)?;
        let share = Self { group, process: process.to_string() };
        for (file, text) in settings.iter().chain([&("cgroup.procs", share.process.clone())]) {
            set(&share.group, file, text)?;
        }
        Ok(share)
    }
}

/// It never makes the file, in case that is no cgroup.
fn set(group: &Path, file: &str, text: &str) -> io::Result<()> {
    io::Write::write_all(
        &mut fs::File::options().write(true).open(group.join(file))?,
        text.as_bytes(),
    )
}

impl Drop for Share {
    /// Only an empty group can be removed.
    fn drop(&mut self) {
        let _ = set(&self.group.join(".."), "cgroup.procs", &self.process);
        let _ = fs::remove_dir(&self.group);
    }
}
