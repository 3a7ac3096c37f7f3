//! Asking a process for its probes and metrics.

use std::io::{Read, Write};
use std::net::TcpStream;

/// The status and the body. `address` may start with `http://`.
pub fn send(address: &str, request: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address.trim_start_matches("http://")).unwrap();
    let mut response = String::new();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}

pub fn get(address: &str, path: &str) -> (u16, String) {
    send(address, &format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"))
}
