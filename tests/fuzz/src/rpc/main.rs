//! A peer's bytes as the calls and the answers of the store and the mirror, which are compiled in
//! from their source.
#![no_main]

mod reference;

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use reference::message::{Answer, Call};
use reference::net::{Reader, Writer};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut calls = Reader::new(input);
    while let Ok((number, call)) = finish(Call::receive(&mut calls)) {
        // A call cannot be compared, but its bytes can.
        let sent = written(|writer| call.send(number, writer));
        let (number, again) = finish(Call::receive(&mut Reader::new(&sent))).unwrap();
        assert_eq!(written(|writer| again.send(number, writer)), sent);
    }
    let mut answers = Reader::new(input);
    let mut twins = Reader::new(input);
    while let Ok((number, answer)) = finish(Answer::receive(&mut answers)) {
        let twin = finish(Answer::receive(&mut twins)).unwrap();
        let sent = written(|writer| answer.send(number, writer));
        match finish(Answer::receive(&mut Reader::new(&sent))).unwrap() {
            // Its words are escaped each time.
            (_, Answer::Failed(_)) => assert!(matches!(twin.1, Answer::Failed(_))),
            again => assert_eq!(again, twin),
        }
    }
});

fn written(send: impl FnOnce(&Writer)) -> Vec<u8> {
    let writer = Writer::default();
    send(&writer);
    writer.0.into_inner()
}

fn finish<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("all of the input is there"),
    }
}
