//! From a list of URLs to addresses.

use std::net::{SocketAddr, ToSocketAddrs};

use super::Error;

/// Every address of every URL in a comma-separated list, in order.
///
/// A name that does not resolve is an error only if none does: one of several servers may be gone.
pub fn resolve_servers(list: &str) -> Result<Vec<SocketAddr>, Error> {
    let mut addresses = Vec::new();
    let mut unresolved = None;
    for url in list.split(',').map(str::trim).filter(|url| !url.is_empty()) {
        match host_and_port(url)?.to_socket_addrs() {
            Ok(found) => addresses.extend(found),
            Err(error) => unresolved = Some(Error::Unreachable(format!("{url:?}: {error}"))),
        }
    }
    if addresses.is_empty() {
        let none = || Error::Config("no server is named; use tcp://HOST:PORT".into());
        return Err(unresolved.unwrap_or_else(none));
    }
    Ok(addresses)
}

fn host_and_port(url: &str) -> Result<&str, Error> {
    let bad = |cause| Error::Config(format!("server {url:?} {cause}; use tcp://HOST:PORT"));
    let address = match url.split_once("://") {
        None => url,
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => rest.trim_end_matches('/'),
        Some(_) => return Err(bad("has an unknown scheme")),
    };
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(address),
        _ => Err(bad("lacks a host or a valid port")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_may_be_bare_ipv6_or_several() {
        let found = resolve_servers("tcp://127.0.0.1:1/, [::1]:2,TCP://127.0.0.2:3,").unwrap();
        let expected = ["127.0.0.1:1", "[::1]:2", "127.0.0.2:3"].map(|text| text.parse().unwrap());
        assert_eq!(found, expected);
    }

    #[test]
    fn a_bad_url_names_the_remedy() {
        for list in ["", "http://127.0.0.1:1", "127.0.0.1", ":1", "127.0.0.1:70000"] {
            let error = resolve_servers(list).unwrap_err().to_string();
            assert!(error.ends_with("use tcp://HOST:PORT"), "{list}: {error}");
        }
    }
}
