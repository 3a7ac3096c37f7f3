//! Which clusters the servers have turned out to be of. Two of them would each grant every lock (R9).

use crate::model::limits::SERVERS_LEARNED_MAX;
use crate::model::{Address, ClusterId};

#[derive(Default)]
pub struct Clusters {
    /// The only one that the session may use.
    pub tie: Option<ClusterId>,
    first: Option<(Address, ClusterId)>,
    /// Servers of any other than that.
    strangers: Vec<Address>,
    /// What the log has said of there being two.
    pub mixture: Option<String>,
}

impl Clusters {
    pub fn tied_to(tie: Option<ClusterId>) -> Self {
        Self { tie, ..Self::default() }
    }

    pub fn strangers(&self) -> usize {
        self.strangers.len()
    }

    /// The error says why the server is of no use. Zero is a cluster that it has not named.
    pub fn meet(&mut self, server: Address, cluster: ClusterId) -> Result<(), String> {
        if cluster == 0 {
            return Ok(());
        }
        let (first_server, first) = *self.first.get_or_insert((server, cluster));
        if first != cluster && self.mixture.is_none() {
            let mixture = self.mixture.insert(match first_server == server {
                true => format!("{server} was of cluster {first:032x} and is now of {cluster:032x}, so its record has been replaced"),
                false => format!(
                    "{first_server} is of cluster {first:032x} and {server} of {cluster:032x}, and both \
                     would grant the same lock; list the servers of one cluster only"
                ),
            });
            tracing::error!("{mixture}");
        }
        self.strangers.retain(|&it| it != server);
        let Some(tie) = self.tie.filter(|&tie| tie != cluster) else { return Ok(()) };
        self.strangers.extend((self.strangers.len() < SERVERS_LEARNED_MAX).then_some(server));
        Err(format!("{server}: it is of cluster {cluster:032x}, not {tie:032x}"))
    }
}
