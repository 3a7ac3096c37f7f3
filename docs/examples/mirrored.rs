//! A small write-back cache that survives its node's death. Threads stand in for machines, channels
//! for the network, and a map for storage. Run it with `cargo run --example mirrored`. Its calls
//! block, so two of these nodes could not back each other up; `heirlock cache-node` does the rest.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use heirlock::mirror::{Call, Copies, Declined, Duty, Primary, Receipt, Task};
use heirlock::{Backup, Client, Config, Error, LockId, Mode, Notice, Token};

const UNFLUSHED_BYTES_MAX: usize = 1 << 20;

/// Each block, and the highest token that it has been used under.
static STORAGE: Mutex<Vec<(LockId, Token, Vec<u8>)>> = Mutex::new(Vec::new());

/// Reads or writes a block, unless someone has used it under a higher token.
fn access(block: LockId, token: Token, write: Option<Vec<u8>>) -> Option<Vec<u8>> {
    let mut storage = STORAGE.lock().unwrap();
    let at = storage.iter().position(|it| it.0 == block).unwrap_or_else(|| {
        storage.push((block, token, Vec::new()));
        storage.len() - 1
    });
    let (_, fence, data) = Some(&mut storage[at]).filter(|it| it.1 <= token)?;
    (*fence, *data) = (token, write.unwrap_or_else(|| data.clone()));
    Some(data.clone())
}

enum Message {
    Write(LockId, Token, Vec<u8>, Sender<()>),
    Flush(LockId, Sender<()>),
    Call(Call<Vec<u8>>, Sender<Result<Receipt, Declined>>),
    Notice(Notice),
}

/// Sends a message to a node, and waits for its answer unless it has died.
fn ask<T>(node: &Sender<Message>, message: impl FnOnce(Sender<T>) -> Message) -> Option<T> {
    let (reply, answer) = channel();
    node.send(message(reply)).ok().and_then(|()| answer.recv().ok())
}

/// Starts a node. Only a real one need keep its `Copies` when it joins again.
fn start(
    url: &str,
    node: u32,
    backup: Option<(u32, Sender<Message>)>,
) -> (Client, Sender<Message>) {
    let (sender, inbox) = channel();
    let (hook, notices) = (sender.clone(), sender.clone());
    let client = Client::builder(Config::new(url).node(node).backup(Backup::WriteThrough))
        .on_flush(move |flush| Ok(ask(&hook, |it| Message::Flush(flush.lock, it)).ok_or("dead")?))
        .connect()
        .unwrap();
    let (listener, worker) = (client.clone(), client.clone());
    thread::spawn(move || {
        while let Ok(notice) = listener.next_notice().wait() {
            let _ = notices.send(Message::Notice(notice));
        }
    });
    thread::spawn(move || serve(&worker, &inbox, backup));
    (client, sender)
}

fn serve(
    client: &Client,
    inbox: &Receiver<Message>,
    backup: Option<(u32, Sender<Message>)>,
) -> Result<(), Error> {
    let mut primary = Primary::<_, Sender<()>>::new(client.session(), UNFLUSHED_BYTES_MAX);
    let (mut copies, mut inherited) =
        (Copies::new(client.node(), UNFLUSHED_BYTES_MAX), HashMap::new());
    client.watch_members()?;
    let naming = backup.as_ref().and_then(|(node, _)| primary.open(*node)).unwrap_or(0);
    loop {
        while let Some(task) = primary.poll() {
            match task {
                Task::Call(call) => {
                    match ask(&backup.as_ref().unwrap().1, |it| Message::Call(call, it)) {
                        Some(Ok(receipt)) => primary.answered(receipt),
                        _ => primary.break_stream(naming),
                    }
                }
                Task::Store(block, token, data) => {
                    access(block, token, Some(data)).ok_or(Error::Lost)?;
                    primary.stored(block);
                }
                Task::Name(node, naming) => {
                    client.name_backup(node, naming).wait().map(|()| primary.backup_set())?
                }
                Task::Unname => {
                    client.set_backup(Backup::WriteThrough).wait().map(|()| primary.backup_set())?
                }
                Task::Finished(reply) => _ = reply.send(()),
            }
        }
        while let Some(duty) = copies.poll() {
            match duty {
                Duty::Claim(failed, blocks) => {
                    for (block, hold) in client.claim_all(failed, blocks).wait()? {
                        let token = hold.as_ref().map(|it| it.token()).map_err(|it| *it);
                        copies.claimed(failed, block, token);
                        inherited.extend(hold.ok().map(|hold| ((failed, block), hold)));
                    }
                }
                Duty::Done(failed) => client.done(failed).wait()?,
                Duty::GiveUp(failed) => client.give_up(failed).wait()?,
                Duty::Store(failed, block, token, data) => {
                    copies.stored(failed, block, access(block, token, Some(data)).is_some());
                }
                Duty::Settle(failed, block) => {
                    inherited.remove(&(failed, block)).unwrap().release_settled().wait()?;
                    copies.settled(failed, block);
                }
                Duty::Release(failed, block) => drop(inherited.remove(&(failed, block))),
                Duty::ReportLoss(_, block) => eprintln!("the last write to {block} is lost"),
            }
        }
        match inbox.recv().map_err(|_| Error::Closed)? {
            Message::Write(block, token, data, reply) => primary.write(block, token, data, reply),
            Message::Flush(block, reply) => primary.flush(block, reply),
            Message::Call(call, reply) => _ = reply.send(copies.take(call, client.is_valid())),
            Message::Notice(Notice::NodeFailed { session, naming, .. }) => {
                copies.failed(session, naming);
            }
            Message::Notice(Notice::MemberLeft { session, .. }) => copies.left(session),
            Message::Notice(_) => {}
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = heirlock::server::Server::start_temporary()?;
    let (backup, to_backup) = start(&server.url(), 2, None);
    let (writer, to_writer) = start(&server.url(), 1, Some((2, to_backup)));

    let guard = writer.lock("block", Mode::Exclusive).wait()?;
    let (block, token) = (guard.lock_id(), guard.token());
    ask(&to_writer, |it| Message::Write(block, token, b"precious".into(), it)).ok_or("dead")?;
    assert!(STORAGE.lock().unwrap().is_empty(), "the write is acknowledged, and only cached");
    writer.abandon().wait();

    // This would be an error, had the data been lost.
    let guard = backup.lock("block", Mode::ProtectedRead).wait()?;
    assert_eq!(access(block, guard.token(), None).ok_or("fenced")?, b"precious");
    println!("node 1 has died, and its write has survived");
    Ok(())
}
