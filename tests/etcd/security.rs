//! etcd's TLS and passwords.

use std::fs;

use heirlock_harness::{Etcd, Listeners, Process, Server, command, own_host};

#[test]
fn tls_works_with_a_client_certificate_and_fails_without() {
    let (directory, host) = (tempfile::tempdir().unwrap(), own_host());
    let at = directory.path().display();
    let leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    let leaf = format!("{leaf} -addext subjectAltName=IP:{host}");
    for (name, rest) in [("ca", ""), ("leaf", &leaf)] {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {rest}"
        );
        Process::run(command("openssl", &words).current_dir(&directory)).succeeds();
    }
    let flags = format!(
        "--cert-file {at}/leaf.pem --key-file {at}/leaf.key --trusted-ca-file {at}/ca.pem --client-cert-auth"
    );
    let client = format!("--cacert {at}/ca.pem --cert {at}/leaf.pem --key {at}/leaf.key");
    let etcd = Etcd::start_with("https", host, &flags, &client);

    let trust = format!("--etcd-cacert {at}/ca.pem");
    let identity = format!("--etcd-cert {at}/leaf.pem --etcd-key {at}/leaf.key");
    for half in [&trust, &identity] {
        etcd.server(half).run("status").fails(1, "cannot use etcd");
    }
    etcd.server(&format!("{trust} {identity}")).shell("").acquire("disk", "ex");
}

#[test]
fn a_user_with_rights_to_the_prefix_alone_can_serve() {
    let (etcd, directory) = (Etcd::start(), tempfile::tempdir().unwrap());
    for words in [
        "user add root:root",
        "user add locks:sésame",
        "role add locks",
        "role grant-permission locks --prefix readwrite /heirlock/",
        "user grant-role locks locks",
        "auth enable",
    ] {
        etcd.control(words).succeeds();
    }
    let file = directory.path().join("password");
    let login = format!("--etcd-user locks --etcd-password-file {}", file.display());
    let attempt = |flags: &str| {
        Server::attempt(Listeners::fresh(), directory.path(), &format!("{} {flags}", etcd.flags()))
    };
    fs::write(&file, "wrong\n").unwrap();
    attempt("").fails(1, "etcd refuses");
    attempt(&login).fails(1, "etcd refuses");
    fs::write(&file, "sésame\r\n").unwrap();
    attempt(&format!("{login} --etcd-prefix /other")).fails(1, "permission denied");

    let litter = crate::pages::key(1);
    etcd.control(&format!("--user root:root put {litter} litter")).succeeds();
    let [mut first, second] = [(); 2].map(|()| etcd.server(&login));
    let mut holder = second.shell("");
    // The join's write has followed the first sweep.
    assert!(etcd.control(&format!("--user root:root get {litter}")).lines.is_empty());
    let grant = holder.acquire("disk", "ex");
    first.process.end_with(rustix::process::Signal::TERM).succeeds();
    second.await_roles(&["active"]);
    assert_eq!(holder.acquire("disk", "ex"), grant);
}

#[test]
fn a_password_may_come_through_a_pipe() {
    let (etcd, directory) = (Etcd::start(), tempfile::tempdir().unwrap());
    for words in ["user add root:secret", "auth enable"] {
        etcd.control(words).succeeds();
    }
    let pipe = directory.path().join("password");
    Process::run(heirlock_harness::command("mkfifo", "").arg(&pipe)).succeeds();
    let login = format!("--etcd-user root --etcd-password-file {}", pipe.display());
    std::thread::spawn(move || std::fs::write(pipe, "secret"));
    etcd.server(&login).shell("").acquire("disk", "ex");
}
