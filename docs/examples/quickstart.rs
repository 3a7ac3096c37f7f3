//! Takes one lock. Start `heirlock serve` first, or name a server in `HEIRLOCK_SERVER`.

use heirlock::{Client, Mode};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = std::env::var("HEIRLOCK_SERVER").unwrap_or("tcp://127.0.0.1:7420".into());
    let client = Client::connect(server)?;
    let guard = client.lock("volume/7", Mode::Exclusive).wait()?;
    println!("volume/7 is ours; write with token {}", guard.token());
    drop(guard);
    Ok(client.close().wait()?)
}
