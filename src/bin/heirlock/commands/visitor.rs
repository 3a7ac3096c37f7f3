//! Who an operator's command says that it is, which depends on the keys that it has.

use heirlock::internals::model::SpaceName;
use heirlock::internals::wire::{Fault, Role};
use heirlock::{Error, Keys};

use super::options::Shared;

#[derive(Clone)]
pub struct Visitor {
    pub keys: Option<Keys>,
    pub space: SpaceName,
    pub role: Role,
}

#[derive(Debug, thiserror::Error)]
#[error("it is of a release that has no spaces and no observers; upgrade it")]
pub struct NoSpaces;

#[derive(Debug, thiserror::Error)]
#[error(
    "there is no space `{0}`; see `heirlock space list`, or make it with `heirlock space create`"
)]
pub struct UnknownSpace(SpaceName);

#[derive(Debug, thiserror::Error)]
#[error("it cannot list the spaces")]
pub struct Unlisted;

impl Visitor {
    /// An observer only if it must be, since a released server knows none.
    pub fn operator(shared: &Shared) -> Result<Self, Error> {
        Self::new(shared, shared.space, Role::Operator)
            .or_else(|lack| Self::new(shared, shared.space, Role::Observer).map_err(|_| lack))
    }

    /// It sees every space if its keys allow, so that a slip in `--space` can be looked up.
    pub fn onlooker(shared: &Shared) -> Result<Self, Error> {
        let role = Role::Steward { may_order: false };
        Self::new(shared, SpaceName::DEFAULT, role)
            .or_else(|_| Self::new(shared, shared.space, role))
    }

    pub fn manager(shared: &Shared) -> Result<Self, Error> {
        Self::new(shared, SpaceName::DEFAULT, Role::Steward { may_order: true })
    }

    fn new(shared: &Shared, space: SpaceName, role: Role) -> Result<Self, Error> {
        let keys = shared.keys_in(space)?;
        keys.iter().try_for_each(|it| role.scope().check(it)).map_err(Error::Config)?;
        Ok(Self { keys, space, role })
    }

    /// Says what a server's refusal of its `Hello` means.
    pub fn interpret(&self, error: anyhow::Error) -> anyhow::Error {
        let is_new = !self.space.is_default() || self.role != Role::Operator;
        match error.downcast_ref() {
            Some(Fault::Malformed) if is_new => NoSpaces.into(),
            Some(Fault::UnknownSpace) => UnknownSpace(self.space).into(),
            _ => error,
        }
    }
}
