//! What becomes of the locks of a program that has died.

use crate::{Program, two_hosts};

#[test]
fn its_persistent_locks_stay_for_adoption_and_the_others_go() {
    let (_server, agents) = two_hosts();
    let [mut first, mut second, mut rival] = [0, 0, 1].map(|host| Program::on(&agents[host]));
    first.ok("lock 0 kept nl wait").ok("lock 0 kept ex wait+convert+persistent");
    first.ok("lock 1 plain ex wait+persistent").ok("lock 1 plain pr wait+convert");
    second.send("lock 0 kept ex orphan").hears("ENOENT");
    first.kill();
    rival.ok("lock 0 plain ex wait");
    assert!(!rival.could_lock("kept", "pr") && !second.could_lock("kept", "pr"));

    second.send("lock 0 plain pr orphan").hears("ENOENT");
    second.send("lock 0 kept pr orphan").hears("EAGAIN").ok("lock 0 kept ex orphan+persistent");
    // It would call the address 1 now, were that taken for a callback.
    rival.ok("lock 1 kept ex");
    second.ok("lock 1 other nl wait").ok("unlock 0 wait");
    rival.hears("done 1 ok");
}

#[test]
fn a_dead_writer_leaves_an_invalid_value_and_no_mark() {
    let (server, mut agents) = two_hosts();
    let mut reader = Program::on(&agents[1]);
    reader.ok("lock 0 r nl wait");
    for host_dies in [false, true] {
        let mut writer = Program::on(&agents[0]);
        writer.ok("lock 0 r ex wait").send("lock 0 r ex wait+convert+valblk old").hears("ok old");
        reader.send("lock 0 r nl wait+convert+valblk").hears("ok old");
        if host_dies {
            agents[0].process.end_with(rustix::process::Signal::KILL);
            server.run("evict 1 --fenced").succeeds();
        }
        writer.kill();
        reader.send("lock 0 r pr wait+convert+valblk").hears("ok invalid");
        reader.ok("lock 0 r nl wait+convert");
    }
    assert_eq!(server.rows("marks list"), serde_json::json!([]));
}

#[test]
fn orphans_can_be_purged_by_process() {
    let (_server, agents) = two_hosts();
    let [mut first, mut second, mut purger] = [(); 3].map(|()| Program::on(&agents[0]));
    first.ok("lock 0 one ex wait+persistent").ok("close");
    second.ok("lock 0 two ex wait+persistent").ok("lock 1 sign ex wait").kill();
    purger.ok("lock 0 sign ex wait").ok("lock 1 own ex wait+persistent");
    purger.ok(&format!("purge 1 {}", first.0.id()));
    assert!(purger.could_lock("one", "ex") && !purger.could_lock("two", "ex"));
    purger.ok("purge 1 0");
    assert!(purger.could_lock("two", "ex") && !purger.could_lock("own", "ex"));
}

#[test]
fn orphans_outlast_a_release_by_force_and_a_deserted_lockspace_is_no_obstacle() {
    let (_server, agents) = two_hosts();
    let [mut next, mut rival] = [Program::start(&agents[0], ""), Program::on(&agents[1])];
    Program::on(&agents[0]).ok("lock 0 r ex wait+persistent").ok("lock 1 sign ex wait").ok("close");
    rival.ok("lock 0 sign ex wait");
    next.send("create s excl").hears("EEXIST").ok("open s").ok("release s 1");
    assert!(!rival.could_lock("r", "pr"));
    next.ok("create s excl").ok("purge 1 0").ok("lock 0 r ex wait").ok("close");
    rival.ok("lock 1 r ex wait");
    next.ok("create s excl");
}
