//! From a list of URLs to addresses.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::client::Error;
use crate::client::core::{LookedUp, Url, keeping_order};
use crate::model::limits::NAME_ADDRESSES_MAX;
use crate::model::{Address, SocketPath};

/// The URLs in a comma-separated list, of which there is at least one. It never waits.
pub fn parse_servers(list: &str) -> Result<Vec<Url>, Error> {
    let urls = list.split(',').map(str::trim).filter(|url| !url.is_empty());
    let urls: Vec<_> = urls.map(parse_url).collect::<Result<_, _>>()?;
    if urls.is_empty() {
        return Err(Error::Config(format!("no server is named; {REMEDY}")));
    }
    Ok(urls)
}

/// The same list, for a caller that can wait for the resolver.
pub struct ServerList(Vec<(Url, Vec<SocketAddr>)>);

impl ServerList {
    /// It looks nothing up yet.
    pub fn new(list: &str) -> Result<Self, Error> {
        Ok(Self(parse_servers(list)?.into_iter().map(|url| (url, Vec::new())).collect()))
    }

    /// Whether its addresses can change.
    pub fn has_names(&self) -> bool {
        self.0.iter().any(|(url, _)| url.host().is_some())
    }

    /// Every address of every URL, in order. A name that does not resolve keeps those that it had.
    /// It is an error only if none has any: one of several servers may be gone.
    pub fn resolve(&mut self) -> Result<Vec<Address>, Error> {
        let mut excuses = Vec::new();
        for (url, known) in &mut self.0 {
            if let Url::Named { text, host, .. } = url {
                match look_up(host) {
                    Ok(found) => *known = keeping_order(known, found),
                    Err(cause) => excuses.push(format!("{text:?}: {cause}")),
                }
            }
        }
        let all = Vec::from_iter(self.0.iter().flat_map(|(url, known)| url.addresses(known)));
        if all.is_empty() { Err(Error::Unreachable(excuses.join("; "))) } else { Ok(all) }
    }
}

/// It finds at least one address, or fails.
pub fn look_up(host: &str) -> LookedUp {
    let found = (host, 0).to_socket_addrs().map_err(|error| error.to_string())?;
    let found = Vec::from_iter(found.take(NAME_ADDRESSES_MAX));
    if found.is_empty() { Err("the name has no address".into()) } else { Ok(found) }
}

fn parse_url(url: &str) -> Result<Url, Error> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("tcp", url));
    // A path may have anything in it, but hardly another URL.
    let is_path = scheme.eq_ignore_ascii_case("unix") || path_meant(url).is_some();
    if rest.contains("://") || !is_path && url.contains(|it: char| it.is_whitespace() || it == ';')
    {
        return Err(Error::Config(format!(
            "server {url:?} looks like several; put commas between them, and nothing else"
        )));
    }
    if scheme.eq_ignore_ascii_case("unix") {
        let bad = |cause| Error::Config(format!("server {url:?}: {cause}"));
        return Ok(Url::Fixed(Address::Unix(SocketPath::new(rest.as_ref()).map_err(bad)?)));
    }
    if let Some(path) = path_meant(url) {
        let meant = format!("unix://{path}");
        return Err(Error::Config(format!("server {url:?} looks like a path; use {meant:?}")));
    }
    let bad = |cause| Error::Config(format!("server {url:?} {cause}; {REMEDY}"));
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "tcp" => Address::Tcp,
        "rdma" => Address::Rdma,
        _ => return Err(bad("has an unknown scheme")),
    };
    let rest = rest.trim_end_matches('/');
    if rest.contains('/') {
        return Err(bad("has a slash out of place"));
    }
    let parts = rest.rsplit_once(':').filter(|(host, _)| !host.is_empty());
    let parts = parts.and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = parts.ok_or_else(|| bad("lacks a host or a valid port"))?;
    let numeric = rest.parse::<SocketAddr>().or(host.parse::<IpAddr>().map(|ip| (ip, port).into()));
    Ok(match numeric {
        Ok(socket) => Url::Fixed(scheme(socket)),
        Err(_) => Url::Named { text: url.into(), scheme, host: host.into(), port },
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_servers(list: &str) -> Result<Vec<Address>, Error> {
        ServerList::new(list)?.resolve()
    }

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
    fn only_a_host_name_needs_a_look_up() {
        let list = "127.0.0.1:1,[::1]:1,::1:1,[fe80::1%2]:1,unix://a,rdma://a:1/,b.c:1";
        let urls = parse_servers(list).unwrap();
        assert_eq!(Vec::from_iter(urls.iter().filter_map(Url::host)), ["a", "b.c"]);
        assert_eq!(urls.iter().position(Url::is_rdma), Some(5));
    }

    #[test]
    fn a_host_is_not_taken_for_a_path() {
        for url in ["unix:7420", "unix:7420/", "tcp://unix:1", "a.sock:1", "rdma://[::1]:2", "host"]
        {
            assert_eq!(path_meant(url), None, "{url}");
        }
    }

    #[test]
    fn only_commas_part_a_list() {
        for list in [
            "a:1 b:1",
            "a:1;b:1",
            "tcp://a:1 tcp://b:1",
            "a:1\nb:1",
            "unix:///a;tcp://b:1",
            "a:1,b:1\tc:1",
        ] {
            assert!(parse_servers(list).unwrap_err().to_string().contains("commas"), "{list}");
        }
    }

    #[test]
    fn a_bad_url_names_the_remedy() {
        for list in
            ["", "tcp:/a:1", "tcp//a:1", "http://127.0.0.1:1", "127.0.0.1", ":1", "127.0.0.1:70000"]
        {
            let error = resolve_servers(list).unwrap_err().to_string();
            assert!(error.ends_with(REMEDY), "{list}: {error}");
        }
    }
}
