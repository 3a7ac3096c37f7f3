//! The metrics' names, types and labels, and the probes.

use std::io::{Read, Write};
use std::net::TcpStream;

use heirlock_harness::{Binary, Listeners, Server, patience, wait_for};

use crate::shape::Shape;
use crate::{released, today};

#[test]
fn every_released_metric_is_exported() {
    scrape(&today()).assert_keeps(&scrape(&released()));
}

fn scrape(binary: &Binary) -> Shape {
    let mut server = Server::start_with(binary, Listeners::fresh(), "--metrics-listen 127.0.0.1:0");
    let line = server.process.next_line().unwrap();
    let address = line.strip_prefix("listening on http://").unwrap();
    server.shell("").acquire("disk", "ex");
    for probe in ["/healthz", "/readyz", "/activez"] {
        wait_for(probe, || get(address, probe));
    }

    let page = wait_for("the shards' metrics", || {
        get(address, "/metrics").filter(|page| page.contains("heirlock_grants_total{"))
    });
    let mut shape = Shape::default();
    for line in page.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            shape.note(format!("there is a {name_and_type}"));
        } else if line.starts_with("heirlock_") {
            let (name, rest) = line.split_once(['{', ' ']).unwrap();
            shape.note(format!("{name} has a sample"));
            for (label, _) in rest.split(',').filter_map(|it| it.split_once('=')) {
                shape.note(format!("{name} has the label {label}"));
            }
        }
    }
    shape
}

/// The body, if the status is 200.
fn get(address: &str, path: &str) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(patience())).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1) == Some("200")).then(|| body.into())
}
