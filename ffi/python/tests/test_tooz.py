"""What tooz's own tests leave out."""

import gc
import os
import uuid

import pytest
from harness import heirlock_command, python, run_python, until, until_waiting
from tooz import NotImplemented, ToozError, coordination

import heirlock


def fresh():
    return f"cinder-{uuid.uuid4()}".encode()


@pytest.fixture
def start(server, start_server):
    started = []

    def start(url=server.tooz_url, member=None):
        coordinator = coordination.get_coordinator(url, member or fresh())
        coordinator.start()
        started.append(coordinator)
        return coordinator

    yield start
    for coordinator in started:
        if coordinator.is_started:
            coordinator.stop()


def evict(server, coordinator):
    client = coordinator._sessions.current.client
    server.command("evict", client.node, "--fenced")
    with pytest.raises(heirlock.LostError):
        while True:
            client.next_notice()


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("{}?leese=3", "no option 'leese'; it has .*lease"),
        ("{}?lease=soon", "number of seconds"),
        ("{}?timeout=0", "above 0"),
        ("{}?lease=600", "out of range"),
        ("{}?space=nowhere", "nowhere"),
        ("{}/a?space=b", "two spaces"),
        ("{}?key_file=/no/such/key", "/no/such/key"),
        ("me:secret@{}", "key_file"),
        ("", "name a server"),
    ],
)
def test_a_wrong_url_is_a_clear_error(start, server, rest, words):
    with pytest.raises(ToozError, match=words):
        start("heirlock://" + rest.format(server.address))


def test_servers_keys_and_spaces_in_the_url(start, start_server, dead_address, tmp_path):
    key, socket = tmp_path / "key", tmp_path / "s"
    heirlock_command("keygen", "--output", key)
    server = start_server("--key-file", key, "--unix-listen", socket)
    server.command("space", "create", "blue", "--key-file", key)
    listed = start(f"heirlock://{dead_address},{server.address}/blue?key_file={key}&lease=5")
    local = start(f"heirlock://{socket}?space=blue&key_file={key}")
    default = start(f"{server.tooz_url}?key_file={key}&encryption=required")
    got = [it.get_lock(b"x").acquire(False) for it in (listed, local, default)]
    assert got == [True, False, True]


def test_timeouts_and_ownership(start):
    name = fresh()
    lock, rival = start().get_lock(name), start().get_lock(name)
    assert not lock.is_still_owner()
    assert lock.acquire(timeout=0) and lock.is_still_owner()
    assert [rival.acquire(0), rival.acquire(0.02), rival.acquire(timeout=0.02)] == [False] * 3
    with pytest.raises(NotImplemented):
        rival.break_()
    assert lock.release() and not lock.is_still_owner()
    assert rival.acquire(False)


def test_a_shared_lock_is_taken_again_past_a_waiting_writer(start, client, spawn):
    name = fresh()
    reader = start().get_lock(name)
    assert reader.acquire(shared=True)
    writer = spawn(start().get_lock(name).acquire)
    until_waiting(client, name)
    assert reader.acquire(shared=True) and reader.release() and reader.is_still_owner()
    assert reader.release() and writer.result()


def test_locks_last_until_the_stop_which_ends_the_waits(start, client, spawn):
    coordinator, held, awaited = start(), fresh(), fresh()
    assert coordinator.get_lock(held).acquire()
    gc.collect()
    assert client.inspect(held).holder_count == 1
    with client.lock(awaited):
        waiter = spawn(coordinator.get_lock(awaited).acquire)
        until_waiting(client, awaited)
        coordinator.stop()
        assert isinstance(waiter.exception(), ToozError)
    assert client.lock(held, nowait=True).is_valid()
    with pytest.raises(ToozError, match="not started"):
        coordinator.get_lock(held).acquire()


def test_a_killed_holder_leaves_its_group_and_no_mark(start, server, client, name):
    source = """
        import sys
        from tooz import coordination
        coordinator = coordination.get_coordinator(sys.argv[1], b"victim")
        coordinator.start()
        coordinator.join_group_create(sys.argv[2].encode())
        print(coordinator.get_lock(sys.argv[2].encode()).acquire())
        input()
    """
    survivor = start()
    with python(source, f"{server.tooz_url}?lease=0.5", name) as process:
        assert process.stdout.readline() == "True\n"
        ring = survivor.join_partitioned_group(name.encode()).ring
        assert b"victim" in ring.nodes
    assert client.lock(name).unrecovered_ranges() == []
    until(survivor.run_watchers)
    assert b"victim" not in ring.nodes


def test_anothers_mark_keeps_nobody_out(start, client, name):
    with client.lock(name):
        client.abandon()
    with start().get_lock(name) as lock:
        assert lock.is_still_owner()


def test_a_lost_session_loses_its_locks_and_is_replaced(start, server, client, spawn):
    coordinator, observer, group, awaited = start(member=b"me"), start(), fresh(), fresh()
    elected = []
    coordinator.join_group_create(group, {"weight": 3})
    coordinator.watch_elected_as_leader(group, elected.append)
    coordinator.run_watchers()
    lock = coordinator.get_lock(fresh())
    assert lock.acquire()
    evict(server, coordinator)
    assert not lock.is_still_owner() and group not in observer.get_groups().get()

    coordinator.heartbeat()
    assert observer.get_members_with_capabilities(group).get() == {b"me": {"weight": 3}}
    assert observer.get_leader(group).get() is None
    coordinator.run_watchers()
    assert len(elected) == 2 and observer.get_leader(group).get() == b"me"
    assert not lock.is_still_owner() and not lock.release()

    with client.lock(awaited):
        waiter = spawn(coordinator.get_lock(awaited).acquire)
        until_waiting(client, awaited)
        evict(server, coordinator)
    assert waiter.result()


def test_a_thread_that_lost_a_shared_object_does_not_release_its_next_holder(start, server, spawn):
    coordinator, name = start(), fresh()
    lock = coordinator.get_lock(name)
    assert lock.acquire()
    evict(server, coordinator)
    assert spawn(lock.acquire).result()
    assert not lock.is_still_owner() and not lock.release()
    rival = start().get_lock(name)
    assert not rival.acquire(False)
    # With no turn of its own, a thread acts for the holder.
    assert lock.is_still_owner() and lock.release()
    assert rival.acquire(False) and not lock.release()


def test_an_outage_is_an_error_and_stops_nothing_for_good(start, start_server):
    server = start_server()
    coordinator = start(f"{server.tooz_url}?timeout=0.3")
    coordinator.join_group_create(b"group")
    lock = coordinator.get_lock(b"x")
    assert lock.acquire()
    with server.paused():
        with pytest.raises(coordination.OperationTimedOut):
            coordinator.get_groups().get()
        assert lock.release()
    assert lock.acquire()
    with server.paused():
        coordinator.stop()


def test_many_groups_and_large_capabilities_survive_a_crash_of_the_server(start, start_server):
    server = start_server()
    member, groups = start(server.tooz_url, b"me"), sorted(fresh() for _ in range(40))
    for group in groups:
        member.join_group_create(group, {"weight": 1})
    large = {"zeros": bytes(100), "ones": b"\xff" * 100, "noise": os.urandom(4000)}
    member.update_capabilities(groups[0], large).get()
    server.kill()
    server.start()
    newcomer = start(server.tooz_url)
    newcomer.join_group(groups[1]).get()
    assert newcomer.get_groups().get() == groups
    assert newcomer.get_member_capabilities(groups[0], b"me").get() == large

    with pytest.raises(ToozError, match="may take 16384 bytes"):
        member.update_capabilities(groups[0], {"too much": bytes(16384)}).get()
    assert newcomer.get_member_capabilities(groups[0], b"me").get() == large


def test_a_group_lives_while_its_maker_or_anyone_who_joined_does(start):
    maker, joiner, observer, group = start(), start(), start(), b"\xff" + fresh()
    maker.create_group(group).get()
    joiner.join_group(group).get()
    joiner.leave_group(group).get()
    maker.stop()
    assert observer.get_members(group).get() == set()
    joiner.stop()
    with pytest.raises(coordination.GroupNotCreated):
        observer.get_members(group).get()


def test_a_deletion_by_another_lasts_and_then_takes_no_room(start):
    maker, deleter, group = start(), start(), fresh()
    maker.create_group(group).get()
    deleter.delete_group(group).get()
    assert group not in start().get_groups().get()
    maker.heartbeat()
    assert not deleter._groups.view().own.revoked
    deleter.stop()
    assert group not in maker.get_groups().get()
    maker.create_group(group).get()


def test_only_one_of_many_makes_a_group(start, spawn):
    group, coordinators = fresh(), [start() for _ in range(6)]
    results = [spawn(lambda it=it: it.create_group(group).get()) for it in coordinators]
    kinds = [type(it.exception()) for it in results]
    assert kinds.count(coordination.GroupAlreadyExist) == 5 and type(None) in kinds


FORK = """
    import contextlib, os, sys
    from tooz import coordination
    name = sys.argv[2].encode()
    coordinator = coordination.get_coordinator(sys.argv[1], b"parent")
    coordinator.start(start_heart=True)
    coordinator.join_group_create(name)
    lock = coordinator.get_lock(name)
    assert lock.acquire()
    parents = coordinator._sessions
    pid = os.fork()
    if pid == 0:
        after_fork()
        # As a green thread would that was waiting at the fork.
        with contextlib.suppress(coordination.ToozConnectionError):
            parents.call(lambda it: it.client.members())
            os._exit(1)
        assert not lock.is_still_owner() and not lock.release() and not lock.acquire(0.02)
        with coordinator.get_lock(name + b"/child"):
            pass
        coordinator.stop()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    print(lock.is_still_owner(), coordinator.get_members(name).get())
    coordinator.stop()
"""
THREADS = """
    after_fork = lambda: None
"""
# oslo.service gives each worker a new hub.
EVENTLET = """
    import eventlet
    eventlet.monkey_patch()
    after_fork = eventlet.hubs.use_hub
"""


@pytest.mark.parametrize("prelude", [THREADS, EVENTLET], ids=["threads", "eventlet"])
def test_a_worker_that_is_forked_after_the_start_has_its_own_session(server, name, prelude):
    assert run_python(prelude + FORK, server.tooz_url, name) == "True {b'parent'}\n"


def test_green_threads_wait_for_each_other(server, name):
    source = """
    import sys
    from tooz import coordination
    name, inside, turns = sys.argv[2].encode(), [], []
    coordinators = [coordination.get_coordinator(sys.argv[1], it) for it in (b"a", b"b")]
    def work(number):
        coordinator = coordinators[number % 2]
        coordinator.join_group_create(name + b"%d" % (number // 2))
        with coordinator.get_lock(name):
            inside.append(number)
            eventlet.sleep(0.002)
            turns.append(inside == [number])
            inside.clear()
    for it in coordinators:
        it.start(start_heart=True)
    with coordinators[0].get_lock(name):
        assert not coordinators[1].get_lock(name).acquire(0.02)
        with eventlet.Timeout(0.02, False):
            coordinators[1].get_lock(name).acquire()
            raise AssertionError
        threads = [eventlet.spawn(work, it) for it in range(40)]
        eventlet.sleep(0)
    for it in threads:
        it.wait()
    for it in coordinators:
        it.stop()
    print(sum(turns))
    """
    assert run_python(EVENTLET + source, server.tooz_url, name) == "40\n"
