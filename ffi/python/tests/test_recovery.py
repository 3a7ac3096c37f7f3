import gc
import pickle

import pytest

import heirlock
from heirlock import END, Mode


@pytest.fixture
def marked(connect, name):
    writer = connect()
    with writer.lock(name):
        writer.abandon()
    return name


def test_the_exception_gives_its_guard_once(client, other, marked):
    with pytest.raises(heirlock.UnrecoveredError, match=marked) as caught:
        client.lock(marked)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with caught.value.take() as guard:
        assert guard.unrecovered_ranges() == [range(END)] and not guard.is_suspect()
        assert guard.is_unrecovered()
        guard.settle()
        assert not guard.is_unrecovered()
    with pytest.raises(heirlock.UsageError, match="taken already"):
        caught.value.take()
    assert other.lock(marked).is_valid()


def test_an_ignored_exception_unlocks_without_the_collector(client, other, marked):
    gc.disable()
    try:
        for each in client, other, client:
            try:
                each.lock(marked, timeout=10)
            except heirlock.UnrecoveredError:
                continue
            pytest.fail("the mark has gone")
    finally:
        gc.enable()


def test_an_unhandled_exception_does_not_hold_up_the_close(client, marked):
    with pytest.raises(heirlock.UnrecoveredError), client, client.lock(marked):
        pass
    assert not client.is_valid()


def test_sets_and_upgrades_say_so_too(client, marked):
    with pytest.raises(heirlock.UnrecoveredError) as caught:
        client.lock_all([(marked, Mode.PR), f"{marked}/whole"])
    with caught.value.take() as (guard, whole):
        assert guard.unrecovered_ranges() and not whole.unrecovered_ranges()
        with pytest.raises(heirlock.UnrecoveredError) as caught:
            guard.upgrade(Mode.EX)
        assert caught.value.take() is guard and guard.mode is Mode.EX


def test_the_backup_goes_first(connect, other, name, spawn):
    backup, writer = connect(), connect()
    writer.set_backup(backup.node, naming=7)
    part, unclaimed = f"{name}/part", f"{name}/unclaimed"
    guards = writer.lock_all([name, (part, Mode.EX, range(10, 20)), unclaimed], exact=True)
    writer.abandon()
    reader = spawn(other.lock, name, Mode.PR)

    notice = backup.next_notice()
    assert notice == heirlock.Notice("node-failed", writer.node, writer.session, 7, None, None)
    whole, ranged, missing = backup.claim_all(notice.session, [name, (part, range(15)), "never"])
    assert whole.token > guards[0].token and whole.mode is Mode.EX and not whole.is_unverified()
    assert (ranged.ranges(), ranged.too_late()) == ([range(10, 15)], [])
    assert missing.reason == "not-held" and whole.inherited_from == writer.session
    assert backup.claim_all(notice.session, [(part, range(12))])[0].reason == "overlap"
    backup.done(notice.session)
    notice = backup.next_notice()
    assert (notice.kind, notice.lock_id) == ("inherited-recalled", whole.lock_id)
    assert whole.is_recalled() and whole.is_valid() and not reader.done()
    with whole:
        whole.release_settled()
    assert reader.result().token > whole.token and not whole.is_valid()
    assert other.lock(unclaimed).is_valid()
    with pytest.raises(heirlock.UsageError, match="released"), whole:
        pass
    ranged.unlock()
    with pytest.raises(heirlock.UnrecoveredError):
        other.lock(part)


def test_giving_up_leaves_the_marks(connect, name):
    backup = connect()
    writer = connect(backup=backup.node)
    with writer.lock_all([name, f"{name}/claimed"]):
        writer.abandon()
    with pytest.raises(heirlock.RefusedError, match="not-held"):
        backup.claim(writer.session, "never")
    backup.claim(writer.session, f"{name}/claimed").release_settled()
    backup.give_up(writer.session)
    assert backup.lock(f"{name}/claimed").is_valid()
    with pytest.raises(heirlock.UnrecoveredError):
        backup.lock(name)


def test_an_absent_backup(connect):
    client = connect(backup=77)
    client.watch_backup()
    assert client.next_notice().kind == "backup-absent"
    connect(node=77)
    assert client.next_notice() == heirlock.Notice("backup-present", 77, None, None, None, None)
