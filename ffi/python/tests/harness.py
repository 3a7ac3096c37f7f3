"""Servers, other interpreters, and waiting for a condition."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

BINARY = os.environ["HEIRLOCK_BINARY"]
PATIENCE = 20


class Server:
    def __init__(self, directory, *flags):
        self.directory, self.flags = directory, flags
        self.address = "127.0.0.1:0"
        self.start()

    def start(self):
        command = [BINARY, "serve", f"--listen={self.address}", f"--state-dir={self.directory}"]
        command += ["--shards=2", "--spin=0", "--log-level=error", *self.flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[2]
        self.address = self.url.removeprefix("tcp://")
        self.tooz_url = f"heirlock://{self.address}"

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def command(self, *arguments):
        return heirlock_command(*arguments, "--server", self.url)


def heirlock_command(*arguments):
    command = [BINARY, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def until(condition):
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never came about"
        time.sleep(0.002)
    return result


def until_waiting(client, lock, count=1):
    until(lambda: client.inspect(lock).waiter_count == count)


@contextlib.contextmanager
def python(source, *arguments):
    """Another interpreter. It is killed at the end, with any that it has forked."""
    command = [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_python(source, *arguments):
    with python(source, *arguments) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    assert "Traceback" not in errors and "panicked" not in errors, errors
    return output
