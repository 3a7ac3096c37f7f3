"""Signals, the GIL, forks, and the interpreter's end."""

import ctypes
import gc
import signal
import threading

import pytest
from harness import python, run_python, until, until_waiting

import heirlock


def test_ctrl_c_withdraws_the_request(server, client, name):
    source = """
        import heirlock, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with heirlock.Client(sys.argv[1]) as client:
            try:
                client.lock(sys.argv[2])
            except KeyboardInterrupt:
                print("interrupted")
                input()
    """
    with client.lock(name), python(source, server.url, name) as process:
        until_waiting(client, name)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        until_waiting(client, name, 0)
        assert process.communicate("\n") == ("", "") and process.returncode == 0


def test_a_handlers_own_timeout_is_not_swallowed(server):
    source = """
        import heirlock, signal, sys
        def alarm(*_):
            raise TimeoutError("mine")
        signal.signal(signal.SIGALRM, alarm)
        with heirlock.Client(sys.argv[1]) as client:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                client.next_notice()
            except TimeoutError as error:
                print(error)
    """
    assert run_python(source, server.url) == "mine\n"


def test_heartbeats_need_no_gil(connect, other, name, spawn):
    # With a hook that is due, so that the library has something to wait for the GIL with.
    client = connect(lease=0.5, on_flush=lambda _: None)
    with client.lock(name) as guard:
        client.lock(f"{name}/dirty")._native.release()
        # PyDLL keeps the GIL during the call.
        spawn(ctypes.PyDLL(None).usleep, 1_200_000).result()
        until(guard.is_valid)
        assert [it.session for it in other.inspect(name).holders] == [client.session]


def test_a_guard_keeps_its_client_and_the_last_ends_the_session(server, other, name):
    before = set(threading.enumerate())
    guard = heirlock.Client(server.url, lease=0.5, on_flush=lambda _: None).lock(name)
    (hooks,) = set(threading.enumerate()) - before
    gc.collect()
    assert guard.is_valid()
    with pytest.warns(ResourceWarning, match="unclosed"):
        del guard
    hooks.join()
    with pytest.raises(heirlock.UnrecoveredError):
        other.lock(name)


@pytest.mark.parametrize("attempt", range(3))
def test_the_interpreter_exits_amid_waits_and_hooks(server, name, attempt):
    source = """
        import heirlock, itertools, sys, threading
        url, name = sys.argv[1:]
        busy = threading.Barrier(6)
        def stuck(_):
            busy.wait()
            threading.Event().wait()
        def churn(client, key):
            for it in itertools.count():
                client.lock(f"{name}/{key}/{it}").release()
                it == 20 and busy.wait()
        client = heirlock.Client(url, backup="write-through")
        hooked = heirlock.Client(url, backup="write-through", on_flush=stuck)
        guard = client.lock(name)
        jobs = [lambda: client.lock(name), client.next_notice, hooked.lock(name + "/h").release]
        for job in jobs + [lambda key=key: churn(client, key) for key in range(4)]:
            threading.Thread(target=job, daemon=True).start()
        busy.wait()
        print("exiting")
    """
    assert run_python(source, server.url, name) == "exiting\n"


def test_a_forked_child_leaves_the_parents_session_alone(server, name):
    source = """
        import heirlock, itertools, logging, os, sys, threading
        url, name = sys.argv[1:]
        stop = threading.Event()
        def churn():
            for it in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                client.lock(f"{name}/{it}").release()
        def child():
            assert not guard.is_valid()
            for call in lambda: client.lock("x"), guard.release, client.members, client.close:
                try:
                    call()
                except heirlock.ForkedError:
                    continue
                raise AssertionError(call)
            with heirlock.Client(url, on_flush=lambda _: None) as own:
                assert own.inspect(name).holders[0].session == client.session
                own.lock(f"{name}/child").release()
            sys.exit(7)
        with heirlock.Client(url, on_flush=lambda _: None) as client, client.lock(name) as guard:
            thread = threading.Thread(target=churn)
            thread.start()
            for _ in range(8):
                pid = os.fork() or child()
                assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
            stop.set()
            thread.join()
            print(guard.is_valid(), client.inspect(name).holder_count)
    """
    assert run_python(source, server.url, name) == "True 1\n"


def test_a_forked_child_has_a_log(server):
    source = """
        import heirlock, logging, os, queue, logging.handlers, sys
        heirlock.Client(sys.argv[1]).close()
        if pid := os.fork():
            sys.exit(os.waitpid(pid, 0)[1] != 0)
        records = queue.SimpleQueue()
        logging.getLogger("heirlock").addHandler(logging.handlers.QueueHandler(records))
        with heirlock.Client(sys.argv[1], backup=99):
            print(records.get().getMessage())
    """
    assert run_python(source, server.url) == "the backup has no session backup=99\n"
