//! A process on a pseudo-terminal, as the leader of its session.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Termios, Winsize, tcgetattr, tcsetwinsize};

use crate::{patience, under, wait_for};

pub struct Terminal {
    pub leader: Child,
    /// The line's settings before the process started.
    pub first_settings: Termios,
    keyboard: File,
    output: Receiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    /// It has 80 columns and 24 rows.
    pub fn open(command: &Command) -> Self {
        crate::process::stop_ignoring_signals();
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        set_size(&keyboard, 80, 24);
        let first_settings = tcgetattr(&keyboard).unwrap();
        let device = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let mut command = under(&["setsid", "--ctty"], command);
        let leader = command.stdin(device()).stdout(device()).stderr(device()).spawn().unwrap();
        let (mut screen, (sender, output)) = (keyboard.try_clone().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut bytes = [0; 1024];
            while let Ok(length @ 1..) = screen.read(&mut bytes) {
                let _ = sender.send(bytes[..length].to_vec());
            }
        });
        Self { leader, first_settings, keyboard, output, unread: String::new() }
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn resize(&mut self, columns: u16, rows: u16) -> &mut Self {
        set_size(&self.keyboard, columns, rows);
        self
    }

    pub fn settings(&self) -> Termios {
        tcgetattr(&self.keyboard).unwrap()
    }

    /// Whether `expect` would return at once.
    pub fn shows(&mut self, text: &str) -> bool {
        self.unread += &String::from_utf8_lossy(&Vec::from_iter(self.output.try_iter().flatten()));
        self.unread.contains(text)
    }

    /// Reads up to the end of this text, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let give_up_at = Instant::now() + patience();
        loop {
            if let Some((before, after)) = self.unread.split_once(text) {
                let before = before.into();
                self.unread = after.into();
                return before;
            }
            match self.output.recv_timeout(give_up_at - Instant::now()) {
                Ok(bytes) => self.unread += &String::from_utf8_lossy(&bytes),
                Err(_) => panic!("expected {text:?}, but the terminal shows {:?}", self.unread),
            }
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the terminal's process to end", || self.leader.try_wait().unwrap())
    }
}

impl Drop for Terminal {
    /// The end of the session's leader hangs up on its jobs.
    fn drop(&mut self) {
        let _ = self.leader.kill();
        let _ = self.leader.wait();
    }
}

fn set_size(terminal: &File, ws_col: u16, ws_row: u16) {
    tcsetwinsize(terminal, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
