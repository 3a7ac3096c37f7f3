import gc
import math
import threading

import pytest
from harness import heirlock_command, until, until_waiting

import heirlock
from heirlock import END, Mode


def test_a_lock_passes_to_its_waiter_with_a_higher_token(client, other, name, spawn, server):
    with client.lock(name) as guard:
        assert (guard.lock_id, guard.mode) == (heirlock.lock_id(name), Mode.EX)
        assert guard.range == range(END) and guard.is_valid() and not guard.is_recalled()
        waiter = spawn(other.lock, name)
        guard.wait_recalled()
        until_waiting(client, name)
        state = client.inspect(name)
        assert state.holders == [
            heirlock.Party(client.node, client.session, Mode.EX, range(END), None)
        ]
        assert [it.session for it in state.waiters] == [other.session]
        until(lambda: name in server.command("locks"))
    assert waiter.result().token > guard.token
    assert not guard.is_valid() and "unlocked" in repr(guard)
    with pytest.raises(heirlock.UsageError, match="unlocked"), guard:
        pass


def test_nowait_and_timeout_leave_no_request(client, other, name):
    with client.lock(name, Mode.PR), other.lock(name, Mode.PR, nowait=True):
        pass
    with client.lock(name):
        with pytest.raises(heirlock.WouldBlockError) as refused:
            other.lock(name, nowait=True)
        assert refused.value.reason == "would-block"
        with pytest.raises(TimeoutError) as late:
            other.lock(name, timeout=0.02)
        assert isinstance(late.value, heirlock.Error)
        until_waiting(client, name, 0)


@pytest.mark.parametrize("timeout", [1e12, math.inf])
def test_a_timeout_may_be_as_long_as_one_likes(client, other, name, spawn, timeout):
    with client.lock(name):
        waiter = spawn(other.lock, name, timeout=timeout)
        until_waiting(client, name)
    assert waiter.result().is_valid()


def test_threads_of_two_sessions_exclude_each_other(client, other, name, spawn):
    def count(client):
        for _ in range(100):
            with client.lock(name) as guard:
                guard.value = (int.from_bytes(guard.value or b"", "little") + 1).to_bytes(
                    4, "little"
                )

    for counter in [spawn(count, it) for it in [client, other] * 4]:
        counter.result()
    assert client.lock(name).value == (800).to_bytes(32, "little")


def test_the_value_block_passes_from_a_cached_lock(client, other, name):
    client.lock(name).value = b"kept"
    assert other.lock(name).value == b"kept".ljust(32, b"\0")


def test_unlocking_caches_and_releasing_gives_back(client, other, name):
    tokens = {client.lock(name).token for _ in range(3)}
    assert len(tokens) == 1
    client.clean(name)
    assert [it.mode for it in other.inspect(name).holders] == [Mode.PR]
    with client.lock(name) as guard:
        guard.release()
        assert other.inspect(name).holders == []


def test_a_guard_in_a_cycle_is_unlocked_by_the_collector(client, other, name):
    cycle = [client.lock(name)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert other.lock(name).is_valid()


def test_upgrade_and_downgrade(client, other, name, spawn):
    guard, rival = client.lock(name, Mode.PR), other.lock(name, Mode.PR)
    with pytest.raises(heirlock.WouldBlockError):
        guard.upgrade(Mode.EX, nowait=True)
    with pytest.raises(heirlock.TimedOutError):
        guard.upgrade(Mode.EX, timeout=0.01)
    assert guard.mode is Mode.PR and guard.is_valid()
    until_waiting(other, name, 0)

    token, upgrade = guard.token, spawn(guard.upgrade, Mode.EX)
    until_waiting(other, name)
    assert guard.is_valid() and guard.token == token
    with pytest.raises(heirlock.UsageError, match="being upgraded"):
        guard.release()
    with pytest.raises(heirlock.DeadlockError):
        rival.upgrade(Mode.EX)
    rival.unlock()
    upgrade.result()
    assert guard.mode is Mode.EX and guard.token > token

    guard.downgrade(Mode.PW)
    guard.downgrade_confirmed(Mode.PR)
    assert other.lock(name, Mode.PR, nowait=True).is_valid()
    with pytest.raises(heirlock.UsageError, match="no downgrade"):
        guard.downgrade(Mode.EX)
    assert guard.mode is Mode.PR and guard.is_valid()


def test_a_guard_that_is_unlocked_during_its_upgrade_stays_so(client, other, name, spawn):
    guard = client.lock(name, Mode.PR)
    with other.lock(name, Mode.PR):
        upgrade = spawn(guard.upgrade, Mode.EX)
        until_waiting(other, name)
        guard.unlock()
    upgrade.result()
    assert other.lock(name).is_valid() and not guard.is_valid()


def test_ranges(client, other, name):
    record = client.lock(name, range=range(100, END), exact=True)
    rest = record.split_off(200)
    assert (record.range, rest.range) == (range(100, 200), range(200, END))
    rest.unlock()
    assert other.lock(name, range=range(200, 300)).range == range(200, 300)
    with pytest.raises(heirlock.WouldBlockError):
        other.lock(name, range=range(199, 201), nowait=True)
    with pytest.raises(heirlock.UsageError, match="whole lock"):
        record.value = b"x"


def test_lock_all_gives_guards_in_the_order_asked_or_none(client, other, name):
    names = [f"{name}/{it}" for it in range(8)]
    wanted = [*names, (name, Mode.PR, range(10)), (name, Mode.PW, range(20, 30))]
    with client.lock_all(wanted) as guards:
        assert [it.lock_id for it in guards[:8]] == [heirlock.lock_id(it) for it in names]
        assert guards[8] is guards[9] and (guards[8].mode, guards[8].range) == (Mode.PW, range(30))
        with pytest.raises(heirlock.TimedOutError):
            other.lock_all([f"{name}/free", names[3]], timeout=0.02)
        assert client.lock(f"{name}/free").is_valid()
    assert len(other.lock_all(names)) == 8


def test_modes_print_as_in_the_commands_and_have_no_order():
    assert f"{Mode.EX} {Mode.PR!s}" == "ex pr"
    with pytest.raises(TypeError, match="no order"):
        max(Mode.EX, Mode.PR)


def test_lock_ids():
    assert heirlock.lock_id("0x2a") == heirlock.lock_id(42) == 42 != heirlock.lock_id(b"42")
    assert heirlock.lock_id("7:9") == 7 << 64 | 9
    assert heirlock.lock_id("abc") == heirlock.lock_id(b"abc") == 0xBA7816BF8F01CFEA414140DE5DAE2223


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda it: it.lock(-1), ValueError, "no lock"),
        (lambda it: it.lock(2**128), ValueError, "no lock"),
        (lambda it: it.lock(None), TypeError, "str, bytes or int"),
        (lambda it: it.lock("x", "shared"), ValueError, "shared"),
        (lambda it: it.lock("x", range=range(5, 5)), ValueError, "empty"),
        (lambda it: it.lock("x", range=range(0, 9, 2)), ValueError, "no step"),
        (lambda it: it.lock("x", range=range(-1, 9)), ValueError, "END"),
        (lambda it: it.lock("x", range=(0, 9)), TypeError, "a range"),
        (lambda it: it.lock("x", timeout=-1), ValueError, "timeout"),
        (lambda it: it.lock("x", timeout=math.nan), ValueError, "timeout"),
        (lambda it: it.lock_all(("x", Mode.PR)), TypeError, "give a list"),
        (lambda it: it.set_backup(True), ValueError, "no backup"),
        (lambda it: it.lock("y", Mode.NL, range=range(9)).split_off(9), ValueError, "cannot split"),
        (lambda it: it.lock_all("abc"), TypeError, "list of locks"),
        (lambda it: setattr(it.lock("y", Mode.NL), "value", bytes(33)), ValueError, "32 bytes"),
        (lambda it: setattr(it.lock("y", Mode.NL), "value", b"x"), ValueError, "pw or ex"),
        (lambda it: it.publish(bytes(257)), ValueError, "256"),
        (lambda it: it.set_backup("nobody"), ValueError, "no backup"),
    ],
)
def test_a_wrong_argument_is_a_clear_error(client, call, error, words):
    with pytest.raises(error, match=words):
        call(client)
    assert client.is_valid()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"lease": 1000}, ValueError, "out of range"),
        ({"lease": -1}, ValueError, "seconds"),
        ({"leese": 1}, TypeError, "leese"),
        ({"node": 0}, ValueError, "node 0"),
        ({"space": "nowhere"}, ValueError, "nowhere"),
        ({"cluster": "xyz"}, ValueError, "names no cluster"),
        ({"encryption": "yes"}, ValueError, "required"),
        ({"key_file": "/no/such/key"}, ValueError, "/no/such/key"),
        ({"on_flush": 1}, TypeError, "callable"),
    ],
)
def test_a_wrong_option_is_a_clear_error(connect, options, error, words):
    with pytest.raises(error, match=words):
        connect(**options)


def test_no_server(dead_address):
    with pytest.raises(ConnectionError, match=dead_address):
        heirlock.Client(dead_address, connect_timeout=0.05)


def test_keys_encryption_spaces_and_clusters(start_server, tmp_path):
    key = tmp_path / "key"
    heirlock_command("keygen", "--output", key)
    server = start_server("--key-file", key, "--require-encryption")
    server.command("space", "create", "blue", "--key-file", key)
    for options in {}, {"key_file": key, "encryption": "off"}, {"key_file": key, "cluster": "1"}:
        with pytest.raises(heirlock.ConnectError):
            heirlock.Client(server.url, connect_timeout=0.2, **options)
    with (
        heirlock.Client(server.url, key_file=key, encryption="required") as first,
        heirlock.Client(server.url, key_file=key, space="blue") as second,
        first.lock("x"),
        second.lock("x", nowait=True),
    ):
        assert (
            second.cluster != first.cluster in server.command("status", "--json", "--key-file", key)
        )
        heirlock.Client(server.url, key_file=key, cluster=first.cluster).close()


def test_hooks_run_before_the_lock_moves(connect, other, name):
    calls = []
    writer = connect(on_flush=calls.append, on_invalidate=calls.append)
    token, lock = writer.lock(name).token, heirlock.lock_id(name)
    other.lock(name, Mode.PR).unlock()
    assert calls == [heirlock.Flush(lock, range(END), token, Mode.EX, Mode.PR)]
    other.lock(name).unlock()
    assert [(type(it), it.lock_id, it.mode) for it in calls[1:]] == [
        (heirlock.Invalidation, lock, Mode.PR)
    ]


def test_a_failing_hook_keeps_the_lock_and_is_logged(connect, other, name, caplog):
    has_room = threading.Event()

    def flush(_):
        if not has_room.is_set():
            raise OSError("disk full")

    with pytest.raises(heirlock.FlushError, match="full"):
        connect(on_flush=flush).lock(name).release()
    assert other.inspect(name).holder_count == 1
    until(lambda: any("the lock is kept" in it for it in caplog.messages))
    has_room.set()
    assert other.lock(name).is_valid()


def test_the_hooks_outlive_any_exception(connect, name):
    errors = [BaseException("as eventlet's Timeout is")]

    def flush(_):
        if errors:
            raise errors.pop()

    connect(on_flush=flush).lock(name).release()
    assert not errors


@pytest.mark.filterwarnings("ignore:coroutine")
def test_a_hook_that_needs_awaiting_does_not_pass_for_done(connect, name):
    async def flush(_):
        pass

    with pytest.raises(heirlock.FlushError, match="AsyncClient"):
        connect(on_flush=flush).lock(name).release()


def test_members(connect):
    watcher = connect()
    watcher.watch_members()

    def expect(kind):
        while (it := watcher.next_notice()).session != member.session or it.kind != kind:
            pass
        assert it.node == member.node

    member = connect(program="cinder", backup="write-through")
    expect("member-joined")
    member.publish(b"here")
    expect("member-changed")
    (found,) = [it for it in watcher.members() if it.session == member.session]
    assert (found.published, found.backup) == (b"here", "write-through")
    assert found.label.startswith("cinder[")
    member.close()
    expect("member-left")


def test_close_waits_for_guards_and_ends_the_waits(client, other, name, spawn):
    guard = client.lock(name)
    with other.lock(f"{name}/theirs"):
        waiter = spawn(client.lock, f"{name}/theirs")
        until_waiting(other, f"{name}/theirs")
        with pytest.raises(heirlock.TimedOutError, match="guard still held"):
            client.close(timeout=0.01)
        assert isinstance(waiter.exception(), heirlock.ClosedError)
    guard.unlock()
    client.close()
    client.close()
    with pytest.raises(heirlock.ClosedError):
        client.next_notice()
    assert other.lock(name, nowait=True).is_valid()


def test_jeopardy_and_loss(start_server):
    server = start_server()
    client = heirlock.Client(server.url, lease=0.3)
    guard = client.lock("x")
    with server.paused():
        with pytest.raises(heirlock.TimedOutError):
            client.lock("y", timeout=0.02)
        assert client.next_notice().kind == "jeopardy"
        assert not guard.is_valid()
    assert client.next_notice().kind == "resumed"
    server.command("evict", client.node, "--fenced")
    with pytest.raises(heirlock.LostError):
        while True:
            client.next_notice()
    assert not guard.is_valid()
