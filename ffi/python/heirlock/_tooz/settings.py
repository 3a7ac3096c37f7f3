"""What a `heirlock://` URL says."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import SplitResult, unquote

from tooz import ToozError, utils

from .._values import Options

PORT = 7420
# As long as with tooz's Redis and etcd drivers. Its users pass no tokens, so short is risky.
LEASE = 30.0
TIMEOUT = 30.0
# About what it costs to sleep and be woken, so a slower answer wastes little.
SPIN = 50e-6

SECONDS = ("connect_timeout", "lease", "timeout")
TEXT = ("cluster", "encryption", "key_file", "space")


@dataclass(frozen=True)
class Settings:
    servers: str
    options: Options
    timeout: float
    """For the server's answer to anything but a request for one of the user's locks."""

    @staticmethod
    def parse(url: SplitResult, query: dict[str, Any]) -> Settings:
        given = utils.collapse(query)
        if unknown := sorted(given.keys() - {*SECONDS, *TEXT}):
            known = ", ".join(sorted(SECONDS + TEXT))
            raise ToozError(f"heirlock:// has no option {unknown[0]!r}; it has {known}")
        if "@" in url.netloc:
            raise ToozError("heirlock:// takes no user or password; name a key with ?key_file=")
        given |= {name: _seconds(name, given[name]) for name in SECONDS if name in given}
        path = unquote(url.path)
        if url.netloc:
            servers = ",".join(_server(host) for host in url.netloc.split(","))
            if (space := path.strip("/")) and given.setdefault("space", space) != space:
                raise ToozError(f"the URL names two spaces, {space!r} and {given['space']!r}")
        elif path:
            servers = f"unix://{path}"
        else:
            raise ToozError("name a server: heirlock://HOST[:PORT] or heirlock:///PATH/OF/SOCKET")
        timeout = given.pop("timeout", TIMEOUT)
        # With a cache, a lock that nobody uses would refuse the next host's non-blocking try.
        fixed = {"backup": "write-through", "cache_capacity": 0, "spin": SPIN}
        return Settings(servers, cast(Options, {"lease": LEASE} | given | fixed), timeout)


def _server(host: str) -> str:
    return f"tcp://{host}" if re.search(r":[^\]]*$", host) else f"tcp://{host}:{PORT}"


def _seconds(name: str, text: Any) -> float:
    try:
        seconds = float(text)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ToozError(f"{name} must be a number of seconds above 0, not {text!r}")
    return seconds
