//! From a list of URLs to addresses.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::client::Error;
use crate::model::{Address, SocketPath};

/// Every address of every URL in a comma-separated list, in order.
///
/// A name that does not resolve is an error only if none does: one of several servers may be gone.
pub fn resolve_servers(list: &str) -> Result<Vec<Address>, Error> {
    let mut addresses = Vec::new();
    let mut unresolved = None;
    for url in list.split(',').map(str::trim).filter(|url| !url.is_empty()) {
        let (scheme, rest) = url.split_once("://").unwrap_or(("tcp", url));
        if scheme.eq_ignore_ascii_case("unix") {
            let bad = |cause| Error::Config(format!("server {url:?}: {cause}"));
            addresses.push(Address::Unix(SocketPath::new(rest.as_ref()).map_err(bad)?));
            continue;
        }
        if let Some(path) = path_meant(url) {
            let meant = format!("unix://{path}");
            return Err(Error::Config(format!("server {url:?} looks like a path; use {meant:?}")));
        }
        let (with_scheme, host_and_port) = check_host_and_port(scheme, rest)
            .map_err(|cause| Error::Config(format!("server {url:?} {cause}; {REMEDY}")))?;
        match host_and_port.to_socket_addrs() {
            Ok(found) => addresses.extend(found.map(with_scheme)),
            Err(error) => unresolved = Some(Error::Unreachable(format!("{url:?}: {error}"))),
        }
    }
    if addresses.is_empty() {
        let none = || Error::Config(format!("no server is named; {REMEDY}"));
        return Err(unresolved.unwrap_or_else(none));
    }
    Ok(addresses)
}

const REMEDY: &str = "use tcp://HOST:PORT, rdma://HOST:PORT or unix://PATH";

/// The path in what can be no HOST:PORT. A host may be named `unix`.
fn path_meant(url: &str) -> Option<&str> {
    let (scheme, rest) = url.split_once(':').unwrap_or_default();
    if scheme.eq_ignore_ascii_case("unix") {
        return rest.trim_end_matches('/').parse::<u16>().is_err().then_some(rest);
    }
    let path = url.strip_prefix("tcp://").unwrap_or(url);
    let is_path = path.starts_with(['/', '.']) || (path.ends_with(".sock") && !path.contains(':'));
    is_path.then_some(path)
}

type Scheme = fn(SocketAddr) -> Address;

fn check_host_and_port<'a>(scheme: &str, rest: &'a str) -> Result<(Scheme, &'a str), &'static str> {
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "tcp" => Address::Tcp,
        "rdma" => Address::Rdma,
        _ => return Err("has an unknown scheme"),
    };
    let address = rest.trim_end_matches('/');
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok((scheme, address))
        }
        _ => Err("lacks a host or a valid port"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_may_be_bare_ipv6_or_several() {
        let found = resolve_servers("tcp://127.0.0.1:1/, [::1]:2,RDMA://127.0.0.2:3,").unwrap();
        let found: Vec<_> = found.iter().map(Address::to_string).collect();
        assert_eq!(found, ["tcp://127.0.0.1:1", "tcp://[::1]:2", "rdma://127.0.0.2:3"]);
    }

    #[test]
    fn a_path_keeps_its_case_and_is_made_absolute() {
        let found = resolve_servers("UNIX:///run/A b:1, 127.0.0.1:1,unix://here").unwrap();
        let here = std::env::current_dir().unwrap().join("here");
        let expected = format!("unix:///run/A b:1,tcp://127.0.0.1:1,unix://{}", here.display());
        assert_eq!(Address::join(&found), expected);
    }

    #[test]
    fn a_host_is_not_taken_for_a_path() {
        for url in ["unix:7420", "unix:7420/", "tcp://unix:1", "a.sock:1", "rdma://[::1]:2", "host"]
        {
            assert_eq!(path_meant(url), None, "{url}");
        }
    }

    #[test]
    fn a_bad_url_names_the_remedy() {
        for list in ["", "http://127.0.0.1:1", "127.0.0.1", ":1", "127.0.0.1:70000"] {
            let error = resolve_servers(list).unwrap_err().to_string();
            assert!(error.ends_with(REMEDY), "{list}: {error}");
        }
    }
}
