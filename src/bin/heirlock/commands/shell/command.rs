//! The shell's language.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use heirlock::{Backup, ByteRange, LockId, Mode, NodeId, Release, Request, SessionId, Value};

use crate::commands::options::duration;

pub const HELP: &str = "\
Commands, one to a line:
  acquire LOCK MODE [nowait] [value] [timeout=DURATION] [range=RANGE [desired=RANGE]]
  downgrade LOCK MODE [settled] [value=HEX] [range=RANGE]
  release LOCK [settled] [value=HEX] [range=RANGE]
  cancel LOCK [range=RANGE]
  claim SESSION LOCK MODE [range=RANGE]
  done SESSION
  give-up SESSION
  backup N|none|write-through [naming=NUMBER]
  inspect LOCK
  members
  watch members|backup
  publish [TEXT|hex=HEX]
  abandon
  close
  help
A LOCK is a number, a pair A:B or a name. A MODE is nl, cr, cw, pr, pw or ex.
A RANGE is START..END in bytes, or START.. for all from there on.";

/// A lock, the text that it was typed as, and the bytes that the command names.
#[derive(Debug)]
pub struct Lock {
    pub id: LockId,
    pub name: String,
    pub range: Option<ByteRange>,
}

impl Lock {
    pub fn bytes(&self) -> ByteRange {
        self.range.unwrap_or(ByteRange::WHOLE)
    }
}

#[derive(Debug)]
pub enum Command {
    /// A blank line or a comment.
    Nothing,
    Help,
    OnLock(Lock, Action),
    Done(SessionId),
    GiveUp(SessionId),
    Backup(Backup),
    NameBackup(NodeId, u64),
    Inspect(Lock),
    Members,
    WatchMembers,
    WatchBackup,
    Publish(Vec<u8>),
    Abandon,
    Close,
}

#[derive(Debug)]
pub enum Action {
    Acquire {
        request: Request,
        wants_value: bool,
    },
    Claim(SessionId, Mode),
    /// A downgrade to `keep`, or a release.
    Lower {
        keep: Option<Mode>,
        how: Release,
        sets_value: bool,
    },
    Cancel,
}

impl Command {
    pub fn parse(line: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(line);
        let words = text.trim_start_matches('\u{feff}').split_whitespace();
        let mut words = words.take_while(|word| !word.starts_with('#'));
        // A guess at the encoding could name another lock than the one meant.
        let garbled = matches!(text, Cow::Owned(_))
            && words.clone().any(|word| word.contains(char::REPLACEMENT_CHARACTER));
        if garbled || line.contains(&0) {
            bail!("this is not UTF-8 text; save the script as UTF-8");
        }
        // Otherwise a comment would swallow the rest of such a script.
        if line.trim_ascii().contains(&b'\r') {
            bail!("a carriage return is inside the line; end lines with LF or CRLF");
        }
        let Some(verb) = words.next() else { return Ok(Self::Nothing) };
        let mut arguments = Arguments { verb: verb.to_ascii_lowercase(), words, range: None };
        let command = arguments.command()?;
        arguments.words.next().map_or(Ok(command), |word| Err(arguments.unexpected(word)))
    }

    pub fn ends_session(&self) -> bool {
        matches!(self, Self::Abandon | Self::Close)
    }
}

struct Arguments<Words> {
    verb: String,
    words: Words,
    /// Of the `range=` that has been read.
    range: Option<ByteRange>,
}

impl<'a, Words: Iterator<Item = &'a str>> Arguments<Words> {
    fn command(&mut self) -> Result<Command> {
        Ok(match self.verb.as_str() {
            "acquire" => self.on_lock(Self::acquire)?,
            "downgrade" => self.on_lock(|it| it.mode().and_then(|mode| it.lower(Some(mode))))?,
            "release" => self.on_lock(|it| it.lower(None))?,
            "cancel" => self.on_lock(|_| Ok(Action::Cancel))?,
            "claim" => {
                let session = self.session()?;
                self.on_lock(|it| Ok(Action::Claim(session, it.mode()?)))?
            }
            "done" => Command::Done(self.session()?),
            "give-up" => Command::GiveUp(self.session()?),
            "backup" => self.naming()?,
            "inspect" => Command::Inspect(self.lock()?),
            "members" => Command::Members,
            "watch" => match self.word("what to watch")?.to_ascii_lowercase().as_str() {
                "members" => Command::WatchMembers,
                "backup" => Command::WatchBackup,
                word => return Err(self.unexpected(word)),
            },
            "publish" => Command::Publish(self.published()?),
            "abandon" => Command::Abandon,
            "close" => Command::Close,
            "help" => Command::Help,
            verb => bail!("{verb:?} is not a command; `help` lists them"),
        })
    }

    fn on_lock(&mut self, action: impl FnOnce(&mut Self) -> Result<Action>) -> Result<Command> {
        let (lock, action) = (self.lock()?, action(self)?);
        match self.next_option()? {
            Some(word) => Err(self.unexpected(word)),
            None => Ok(Command::OnLock(Lock { range: self.range, ..lock }, action)),
        }
    }

    /// The next word but for a `range=`, which every command on a lock takes.
    fn next_option(&mut self) -> Result<Option<&'a str>> {
        let Some(word) = self.words.next() else { return Ok(None) };
        let (name, Some(text)) = option(word) else { return Ok(Some(word)) };
        if name != "range" {
            return Ok(Some(word));
        }
        ensure!(self.range.replace(text.parse()?).is_none(), "a command takes only one range");
        self.next_option()
    }

    fn acquire(&mut self) -> Result<Action> {
        let mut request = Request::new(self.mode()?);
        let (mut wants_value, mut desired) = (false, None::<ByteRange>);
        while let Some(word) = self.next_option()? {
            request = match option(word) {
                (name, None) if name == "nowait" => request.nowait(),
                (name, None) if name == "value" => {
                    wants_value = true;
                    request.with_value()
                }
                (name, Some(text)) if name == "desired" => {
                    request.desired(*desired.insert(text.parse()?))
                }
                (name, Some(text)) if name == "timeout" => {
                    let timeout = duration(&text.to_ascii_lowercase());
                    request.timeout(timeout.map_err(|cause| anyhow!("{word:?}: {cause}"))?)
                }
                _ => return Err(self.unexpected(word)),
            };
        }
        if let Some(desired) = desired {
            let lies_around = self.range.is_some_and(|range| desired.contains(range));
            ensure!(lies_around, "desired={desired} needs a range= that lies within it");
        }
        Ok(Action::Acquire { request, wants_value })
    }

    fn lower(&mut self, keep: Option<Mode>) -> Result<Action> {
        let (mut release, mut sets_value) = (Release::new(), false);
        while let Some(word) = self.next_option()? {
            release = match option(word) {
                (name, None) if name == "settled" => release.settled(),
                (name, Some(text)) if name == "value" => {
                    sets_value = true;
                    release.value(value_block(text)?)
                }
                _ => return Err(self.unexpected(word)),
            };
        }
        Ok(Action::Lower { keep, how: release, sets_value })
    }

    fn naming(&mut self) -> Result<Command> {
        let backup = self.backup()?;
        let Some(word) = self.words.next() else { return Ok(Command::Backup(backup)) };
        let naming =
            Some(option(word)).filter(|it| it.0 == "naming").and_then(|it| it.1?.parse().ok());
        let (node, naming) = backup.node().zip(naming).ok_or_else(|| self.unexpected(word))?;
        Ok(Command::NameBackup(node, naming))
    }

    fn published(&mut self) -> Result<Vec<u8>> {
        let word = self.words.next().unwrap_or_default();
        match option(word) {
            (name, Some(digits)) if name == "hex" => hex::decode(digits).map_err(|_| {
                anyhow!("{word:?} is not bytes; write each as two hexadecimal digits")
            }),
            _ => Ok(word.into()),
        }
    }

    fn backup(&mut self) -> Result<Backup> {
        match self.word("the backup")?.to_ascii_lowercase().as_str() {
            "none" => Ok(Backup::None),
            "write-through" => Ok(Backup::WriteThrough),
            word => word.parse().map(Backup::Node).map_err(|_| self.unexpected(word)),
        }
    }

    fn lock(&mut self) -> Result<Lock> {
        self.word("LOCK").map(|name| Lock { id: name.into(), name: name.into(), range: None })
    }

    fn mode(&mut self) -> Result<Mode> {
        Ok(self.word("MODE")?.parse()?)
    }

    fn session(&mut self) -> Result<SessionId> {
        let word = self.word("SESSION")?;
        word.parse().ok().with_context(|| {
            format!("{word:?} is not a session; use the number that `node-failed` gave")
        })
    }

    fn word(&mut self, role: &str) -> Result<&'a str> {
        self.words.next().with_context(|| format!("{role} is missing; write `{}`", self.usage()))
    }

    fn unexpected(&self, word: &str) -> anyhow::Error {
        anyhow!("{word:?} does not belong here; write `{}`", self.usage())
    }

    fn usage(&self) -> &'static str {
        let mut forms = HELP.lines().map(str::trim);
        forms.find(|form| form.starts_with(&self.verb)).expect("the help lists every command")
    }
}

/// Splits `name` or `name=text`, with the name in lower case.
fn option(word: &str) -> (String, Option<&str>) {
    let (name, text) = word.split_once('=').map_or((word, None), |(name, text)| (name, Some(text)));
    (name.to_ascii_lowercase(), text)
}

/// Fewer than 32 bytes are padded with zeros.
fn value_block(text: &str) -> Result<Value> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    let mut value = Value::default();
    let filled = value.get_mut(..digits.len() / 2).filter(|bytes| !bytes.is_empty());
    filled.and_then(|bytes| hex::decode_to_slice(digits, bytes).ok()).with_context(|| {
        format!("{text:?} is not a value; write 1 to 32 bytes, each as two hexadecimal digits")
    })?;
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meaning(line: &[u8]) -> String {
        format!("{:?}", Command::parse(line).unwrap())
    }

    #[test]
    fn case_spacing_and_comments_change_nothing() {
        let spellings: [&[u8]; 4] = [
            b"ACQUIRE vol#1 Ex NoWait TIMEOUT=1S\r\n",
            b"\xef\xbb\xbfacquire vol#1 ex timeout=1000ms nowait",
            b"\tacquire\tvol#1  ex nowait timeout=1s \n",
            b"acquire vol#1 ex nowait timeout=1s # caf\xe9",
        ];
        for line in spellings {
            assert_eq!(meaning(line), meaning(b"acquire vol#1 ex nowait timeout=1s"));
        }
        assert_ne!(meaning(b"cancel a"), meaning(b"cancel A"));
    }

    #[test]
    fn a_bad_line_names_the_remedy() {
        let cases: [(&[u8], &str); 17] = [
            (b"acquire a ex range=5..5", "START below END"),
            (b"release a range=..5", "use START..END"),
            (b"cancel a range=", "use START..END"),
            (b"claim 1 a ex range=0..1 range=2..3", "only one range"),
            (b"acquire a ex desired=0..9", "needs a range="),
            (b"acquire a ex range=0..9 desired=1..", "lies within it"),
            (b"inspect a range=0..1", "write `inspect LOCK`"),
            (b"lock a", "`help` lists them"),
            (b"acquire a", "MODE is missing; write `acquire LOCK MODE"),
            (b"acquire a rw", "use nl, cr, cw, pr, pw or ex"),
            (b"acquire a ex timeout=5", "500ms"),
            (b"release a nowait", "write `release LOCK"),
            (b"close now", "write `close`"),
            (b"done node1", "not a session"),
            (b"backup -1", "write `backup N|none|write-through"),
            (b"cancel caf\xe9", "UTF-8"),
            (b"# note\rclose\r", "LF or CRLF"),
        ];
        for (line, remedy) in cases {
            let message = Command::parse(line).unwrap_err().to_string();
            assert!(message.contains(remedy), "{message}");
        }
    }

    #[test]
    fn a_value_is_one_to_32_whole_bytes() {
        assert_eq!(value_block("0xC0fe").unwrap()[..3], [0xc0, 0xfe, 0]);
        assert_eq!(value_block(&"ff".repeat(32)).unwrap(), [0xff; 32]);
        for text in ["", "f", "abc", "zz", &"ff".repeat(33)] {
            assert!(value_block(text).is_err(), "{text}");
        }
    }
}
