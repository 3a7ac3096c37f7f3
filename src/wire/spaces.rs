//! A steward's questions about the spaces and the servers. They are framed as an operator's are.

use serde::{Deserialize, Serialize};

use super::operator::{Text, decode_query, encode_query};
use super::{Fault, Frame, Message};
use crate::model::{Address, Epoch, SettingChanges, SpaceName, SpaceSettings};

/// Each is answered by the [`Listed`] rows that stand after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "query", rename_all = "kebab-case", deny_unknown_fields)]
pub enum SpaceQuery {
    List,
    Create {
        space: Text<SpaceName>,
        settings: SettingChanges,
    },
    Set {
        space: Text<SpaceName>,
        settings: SettingChanges,
    },
    Delete {
        space: Text<SpaceName>,
    },
    /// This and the rest are answered once the wish is recorded. The moves follow.
    Move {
        space: Text<SpaceName>,
        server: Text<Address>,
    },
    Balance,
    Drain {
        server: Text<Address>,
        draining: bool,
    },
}

impl Message<'_> for SpaceQuery {
    fn encode(&self, output: &mut Vec<u8>) {
        encode_query(self, output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        decode_query(frame, body)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "row", rename_all = "kebab-case")]
pub enum Listed {
    Space(Box<SpaceRow>),
    Server(ServerRow),
    /// Of a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpaceRow {
    pub space: Text<SpaceName>,
    /// The active one, if there is one.
    pub server: Option<Text<Address>>,
    pub epoch: Option<Text<Epoch>>,
    /// The server that is to follow it. `default` is followed by all.
    pub standby: Option<Text<Address>>,
    /// Whether a standby has every grant.
    pub in_step: bool,
    pub moving_to: Option<Text<Address>>,
    /// As JSON, since a later release may have more. Null if they cannot be read. Those of `default`
    /// are the flags of the server that answers.
    pub settings: serde_json::Value,
}

impl SpaceRow {
    /// Of one that no server has.
    pub fn new(space: SpaceName, settings: Option<SpaceSettings>) -> Self {
        let settings = serde_json::to_value(settings).expect("it has only numbers and words");
        let (server, epoch, standby, in_step, moving_to) = Default::default();
        Self { space: Text(space), server, epoch, standby, in_step, moving_to, settings }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerRow {
    pub url: Text<Address>,
    pub draining: bool,
    /// How many it is active for.
    pub space_count: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_of_a_later_release_is_no_error() {
        let row = serde_json::from_str::<Listed>(r#"{"row":"rack","name":"a"}"#);
        assert_eq!(row.unwrap(), Listed::Unknown);
    }
}
