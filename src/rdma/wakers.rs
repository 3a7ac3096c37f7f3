//! One descriptor that is readable when any of several is, or when a time has come.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

pub struct Wakers {
    epoll: OwnedFd,
    timer: OwnedFd,
    alarm: Option<Instant>,
}

impl Wakers {
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let wakers =
            Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, timer, alarm: None };
        wakers.watch(&wakers.timer)?;
        Ok(wakers)
    }

    pub fn watch(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    pub fn unwatch(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    /// An alarm that has gone off stays readable until another is set, or none.
    pub fn set_alarm(&mut self, alarm: Option<Instant>) {
        if std::mem::replace(&mut self.alarm, alarm) != alarm {
            // Zero would turn it off.
            let left = |at: Instant| {
                at.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
            };
            let it_value =
                alarm.map(left).unwrap_or_default().try_into().expect("it is seconds away");
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .expect("the time is valid");
        }
    }
}

impl AsFd for Wakers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
