//! What a host's environment says about RDMA. It is a matter of the network and the card, so it is
//! the same for every program there.

use std::io;

use super::verbs::Limits;

const TOS: &str = "HEIRLOCK_RDMA_TOS";
const LIMITS: &str = "HEIRLOCK_RDMA_LIMITS";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    pub type_of_service: Option<u8>,
    shared_receives: Option<usize>,
    completions: Option<usize>,
    queue_depth: Option<usize>,
    inline_bytes: Option<usize>,
    /// The device never says that a queue pair has had its last receive, and need not be waited for.
    pub assumes_last_receive: bool,
}

impl Tuning {
    pub fn from_environment() -> io::Result<Self> {
        let [tos, limits] = [TOS, LIMITS].map(|name| std::env::var_os(name).unwrap_or_default());
        Self::parse(&tos.to_string_lossy(), &limits.to_string_lossy())
            .map_err(|cause| io::Error::new(io::ErrorKind::InvalidInput, cause))
    }

    fn parse(tos: &str, limits: &str) -> Result<Self, String> {
        let bad_tos =
            |_| format!("{TOS} cannot be {tos:?}; use 0 to 255, which is the DSCP times 4");
        let tos = Some(tos.trim()).filter(|it| !it.is_empty());
        let mut tuning = Self {
            type_of_service: tos.map(str::parse).transpose().map_err(bad_tos)?,
            ..Self::default()
        };
        for setting in limits.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            match setting.split_once('=').map(|(name, number)| (name, number.parse())) {
                Some(("shared", Ok(number))) => tuning.shared_receives = Some(number),
                Some(("completions", Ok(number))) => tuning.completions = Some(number),
                Some(("depth", Ok(number))) => tuning.queue_depth = Some(number),
                Some(("inline", Ok(number))) => tuning.inline_bytes = Some(number),
                None if setting == "no-last-wqe" => tuning.assumes_last_receive = true,
                _ => {
                    return Err(format!(
                        "{LIMITS} cannot have {setting:?}; use shared=N, completions=N, depth=N, inline=N or no-last-wqe, with commas between"
                    ));
                }
            }
        }
        Ok(tuning)
    }

    pub fn lower(&self, limits: Limits) -> Limits {
        let lower = |limit: usize, to: Option<usize>| to.map_or(limit, |to| to.min(limit));
        Limits {
            shared_receives: limits
                .shared_receives
                .map(|it| lower(it, self.shared_receives))
                .filter(|&it| it > 0),
            completions: lower(limits.completions, self.completions),
            queue_depth: lower(limits.queue_depth, self.queue_depth),
            inline_bytes: lower(limits.inline_bytes, self.inline_bytes),
            ..limits
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_names_its_variable_and_an_empty_one_is_unset() {
        assert_eq!(Tuning::parse("", ""), Ok(Tuning::default()));
        let tuning = Tuning::parse(" 106\r", "shared=0, inline=48,").unwrap();
        assert_eq!(
            (tuning.type_of_service, tuning.shared_receives, tuning.inline_bytes),
            (Some(106), Some(0), Some(48))
        );
        for tos in ["256", "-1", "af31"] {
            assert!(Tuning::parse(tos, "").unwrap_err().starts_with(TOS));
        }
        for limits in ["shared", "shared=0 depth=4", "size=1"] {
            assert!(Tuning::parse("", limits).unwrap_err().starts_with(LIMITS));
        }
    }
}
