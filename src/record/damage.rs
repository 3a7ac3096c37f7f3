//! Why some bytes are not a record.

use super::PageName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it is not a Heirlock record")]
    Foreign,
    #[error("it is cut short or its checksum does not match")]
    Checksum,
    #[error("it has format version {0}, which needs a later release of Heirlock")]
    Version(u32),
    #[error("it has a section with tag {0}, which needs a later release of Heirlock")]
    Section(u32),
    #[error("it has flags {0:#x}, which needs a later release of Heirlock")]
    Flags(u32),
    #[error("its contents do not add up")]
    Inconsistent,
    #[error("its page of marks {0} is missing")]
    MissingPage(PageName),
    #[error("its page of marks {0} is cut short or altered")]
    DamagedPage(PageName),
    #[error("its page of marks {0} has the contents of another page")]
    WrongPage(PageName),
}
