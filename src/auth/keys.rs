//! A key file, and reading it again.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use super::{Denial, Encryption, Key, KeyRing, Scope};
use crate::model::SpaceName;
use crate::model::limits::{KEY_FILE_BYTES_MAX, KEYS_MAX};

/// The contents of a key file, as `heirlock keygen` writes it. Clones share them.
///
/// ```no_run
/// use heirlock::{Config, Keys};
///
/// let keys = Keys::from_file("/etc/heirlock/node-1.key")?;
/// let config = Config::new("tcp://10.0.0.1:7420").node(1).keys(keys);
/// # Ok::<(), heirlock::KeyError>(())
/// ```
#[derive(Clone)]
pub struct Keys {
    file: Option<Arc<Path>>,
    ring: KeyRing,
}

/// Why keys cannot be read. The message never quotes them.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

impl Keys {
    /// Reads a key file. A client reads it again when a server knows none of its keys, so that
    /// keys can be rotated under a running session.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        // The process may change its directory before the file is read again.
        let file = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into());
        Ok(Self { ring: KeyRing::new(read(&file)?), file: Some(file.into()) })
    }

    /// Reads the file again, if there is one, for every client and server that has a clone.
    /// Established connections stay. After an error the old keys do too.
    pub fn reload(&self) -> Result<(), KeyError> {
        self.file.as_deref().map_or(Ok(()), |file| self.replace(read(file)?))
    }

    /// Puts the keys of `other` in place of these, as [`reload`](Self::reload) does a file's.
    pub fn replace_with(&self, other: &Self) -> Result<(), KeyError> {
        self.replace(other.ring.all())
    }

    fn replace(&self, new: Vec<Key>) -> Result<(), KeyError> {
        self.ring.replace(new).map_err(|cause| KeyError(cause.into()))
    }
}

// What follows is not on `Keys`, to keep it out of the public API.

/// Makes an attempt at a proof, and another with the file read again if no key was shared.
pub fn with_reload<T>(
    keys: Option<&Keys>,
    mut attempt: impl FnMut() -> Result<T, Denial>,
) -> Result<T, Denial> {
    match attempt() {
        Err(Denial::NoSharedKey(..)) if keys.is_some_and(|keys| keys.reload().is_ok()) => attempt(),
        outcome => outcome,
    }
}

/// The same keys, for use in another space.
pub fn keys_within(keys: &Keys, space: SpaceName) -> Keys {
    Keys { ring: keys.ring.within(space), ..keys.clone() }
}

/// The same keys, for handshakes that ask for this.
pub fn keys_with(keys: Keys, encryption: Encryption) -> Keys {
    Keys { ring: keys.ring.with(encryption), ..keys }
}

impl KeyRing {
    /// The ring that `keys` fills, now and at each reload.
    pub fn of(keys: &Keys) -> Self {
        keys.ring.clone()
    }
}

impl Scope {
    /// See [`KeyRing::for_scope`].
    pub fn keys(self, keys: &Keys) -> Vec<Key> {
        keys.ring.for_scope(self)
    }

    /// What to say if `keys` has none for this scope.
    pub fn check(self, keys: &Keys) -> Result<(), String> {
        if !self.keys(keys).is_empty() {
            return Ok(());
        }
        let held: BTreeSet<_> =
            keys.ring.all().iter().map(|key| key.scope.within(key.space)).collect();
        let (held, remedy) = (Vec::from_iter(held).join(", "), self.remedy(keys.ring.space));
        let needed = self.within(keys.ring.space);
        let spaces = BTreeSet::from_iter(keys.ring.all().iter().map(|key| key.space));
        if let (1, Some(its)) = (
            spaces.len(),
            spaces.first().filter(|it| ![keys.ring.space, SpaceName::DEFAULT].contains(it)),
        ) {
            return Err(format!(
                "this needs the {needed} key, and has only {held}; name its space with --space {its}"
            ));
        }
        Err(format!("this needs the {needed} key, and has only {held}; make it with {remedy}"))
    }
}

/// For keys that come from elsewhere than a file.
impl FromStr for Keys {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let keys =
            parse(text).map_err(|cause| KeyError(format!("cannot use the keys: {cause}")))?;
        Ok(Self { file: None, ring: KeyRing::new(keys) })
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Keys").field("file", &self.file).finish_non_exhaustive()
    }
}

fn read(file: &Path) -> Result<Vec<Key>, KeyError> {
    // The message is not to repeat a secret.
    if file.to_string_lossy().contains("heirlock1:") && !file.exists() {
        return Err(KeyError("a key stands where its file's name belongs; name the file".into()));
    }
    let text = File::open(file)
        .and_then(|it| io::read_to_string(it.take(KEY_FILE_BYTES_MAX as u64 + 1)))
        .map_err(|error| format!("{error}; name a file that `heirlock keygen` wrote"));
    text.and_then(|text| parse(&text))
        .map_err(|cause| KeyError(format!("cannot use the key file {file:?}: {cause}")))
}

fn parse(text: &str) -> Result<Vec<Key>, String> {
    if text.len() > KEY_FILE_BYTES_MAX {
        return Err(format!(
            "it has over {KEY_FILE_BYTES_MAX} bytes; make one with `heirlock keygen`"
        ));
    }
    let lines = text.trim_start_matches('\u{feff}').lines();
    let lines = (1..).zip(lines.map(|line| line.split_once('#').map_or(line, |it| it.0).trim()));
    let keys = lines.filter(|(_, line)| !line.is_empty()).map(|(number, line)| {
        Key::parse(line).ok_or(format!("line {number} is no key, or is damaged; copy it again, or make one with `heirlock keygen`"))
    });
    match keys.collect::<Result<Vec<_>, _>>()? {
        keys if keys.is_empty() => Err("there is no key; make one with `heirlock keygen`".into()),
        keys if keys.len() > KEYS_MAX => {
            Err(format!("there are over {KEYS_MAX} keys; take the old ones out"))
        }
        keys => Ok(keys),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_given_for_its_files_name_is_not_repeated() {
        let error = Keys::from_file(Key::generate().reveal()).unwrap_err().to_string();
        assert!(error.contains("name the file") && !error.contains("heirlock1"), "{error}");
    }

    #[test]
    fn a_file_may_have_been_through_an_editor() {
        let line = Key::generate().reveal();
        for text in [
            "KEY",
            "KEY\n",
            "KEY\r\n",
            "\u{feff}KEY",
            "KEY # ours",
            "KEY#1\r\n",
            "# ours\r\n\r\n \tKEY \r\n\r\n",
        ] {
            let keys: Keys = text.replace("KEY", &line).parse().unwrap();
            assert_eq!(keys.ring.all().iter().map(Key::reveal).collect::<Vec<_>>(), [&*line]);
        }
    }

    #[test]
    fn a_damaged_cluster_key_is_noticed_and_not_quoted() {
        let line = Key::generate().reveal();
        for index in 0..line.len() {
            let other = if line.as_bytes()[index] == b'0' { "1" } else { "0" };
            let text = format!("\n{}{other}{}", &line[..index], &line[index + 1..]);
            let error = text.parse::<Keys>().unwrap_err().to_string();
            assert!(error.contains("line 2"), "{error}");
            assert!(!error.contains(&line[line.len() - 8..]) && !error.contains(&line[40..48]));
        }
    }

    #[test]
    fn only_a_cluster_key_gives_others() {
        let node = Key::generate().for_scope(Scope::Node(1)).unwrap();
        let keys: Keys = node.reveal().parse().unwrap();
        assert_eq!(Scope::Node(1).check(&keys), Ok(()));
        for scope in [Scope::Cluster, Scope::Node(11), Scope::Temporary, Scope::Operator] {
            assert!(scope.check(&keys).unwrap_err().contains("has only node-1"));
        }
    }

    #[test]
    fn a_key_opens_its_own_space_and_no_other() {
        let (root, [one, other]) =
            (Key::generate(), ["one", "other"].map(|it| it.parse().unwrap()));
        let line = root.for_space(one).unwrap().reveal();
        assert!(line.starts_with("heirlock1:one/cluster:"));
        let (root, tenant): (Keys, Keys) = (root.reveal().parse().unwrap(), line.parse().unwrap());
        let secrets = |keys, space, scope: Scope| {
            Vec::from_iter(scope.keys(&keys_within(keys, space)).iter().map(|it| it.sign(&[])))
        };
        for scope in [Scope::Cluster, Scope::Node(1), Scope::Operator, Scope::Observer] {
            assert_eq!(secrets(&tenant, one, scope), secrets(&root, one, scope));
            for space in [other, SpaceName::DEFAULT] {
                assert_ne!(secrets(&root, one, scope), secrets(&root, space, scope));
                assert!(
                    scope.check(&keys_within(&tenant, space)).unwrap_err().contains("one/cluster")
                );
            }
        }
    }

    #[test]
    fn an_operators_key_gives_the_observers_and_not_the_reverse() {
        let root = Key::generate();
        let [operator, observer] =
            [Scope::Operator, Scope::Observer].map(|it| root.for_scope(it).unwrap());
        assert_eq!(operator.for_scope(Scope::Observer).unwrap().reveal(), observer.reveal());
        assert!(observer.for_scope(Scope::Operator).is_none());
    }

    #[test]
    fn a_cluster_key_is_not_replaced_by_a_lesser_one() {
        let cluster = Key::generate();
        let keys: Keys = cluster.reveal().parse().unwrap();
        let lesser = cluster.for_scope(Scope::Operator).unwrap().reveal().parse().unwrap();
        assert!(keys.replace_with(&lesser).is_err());
        assert_eq!(Scope::Cluster.check(&keys), Ok(()));
    }
}
