"""Hosts on one machine: each has its own network namespace and name, and all meet on a bridge.

The bridge is in a namespace too, so nothing here can reach, or change, the machine's own network.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.receiver import Receiver

HUB = "10.7.0.254"
_CLONE_NEWNET = 0x40000000
_ENTER = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec "$@"'


def why_not():
    """Return what this machine lacks, or None."""
    if absent := [name for name in ("ip", "nft", "unshare") if not shutil.which(name)]:
        return f"needs {', '.join(absent)}, from iproute2, nftables and util-linux"
    probe = subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True)
    return "needs the right to make namespaces, which root has" if probe.returncode else None


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Network(contextlib.ExitStack):
    def __init__(self, hosts):
        super().__init__()
        self.addresses = {host: f"10.7.0.{number}" for number, host in enumerate(hosts, 1)}
        self.processes = {}
        self._prefix = f"otel-train-{secrets.token_hex(3)}"
        self._names = Path("hosts").absolute()

    def build(self):
        lines = [f"{address} {host}" for host, address in self.addresses.items()]
        self._names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        hub = self._add("hub")
        _ip(f"-n {hub} link add bridge0 up type bridge")
        _ip(f"-n {hub} address add {HUB}/24 dev bridge0")
        for host, address in self.addresses.items():
            own = self._add(host)
            _ip(f"-n {hub} link add to-{host} up master bridge0 type veth peer eth0 netns {own}")
            _ip(f"-n {own} address add {address}/24 dev eth0")
            _ip(f"-n {own} link set eth0 up")
        return self

    def receiver(self):
        """An OTLP server that every host reaches."""

        def in_the_hub():
            with open(f"/run/netns/{self._prefix}-hub") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return Receiver(host=HUB)

        # Only the calling thread changes its namespace.
        with ThreadPoolExecutor(1) as pool:
            return self.enter_context(pool.submit(in_the_hub).result())

    def start(self, host, command, variables):
        inside = ["ip", "netns", "exec", f"{self._prefix}-{host}", "unshare", "--uts", "--mount"]
        with open(f"{host}.log", "w") as log:
            self.processes[host] = subprocess.Popen(
                [*inside, "sh", "-c", _ENTER, "sh", self._names, host, *command],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "NO_PROXY": "*"} | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.callback(self.processes[host].wait)
        self.callback(self.send, host, signal.SIGKILL)

    def send(self, host, number):
        """Give every process of that host the signal."""
        listed = ["ip", "netns", "pids", f"{self._prefix}-{host}"]
        for pid in subprocess.run(listed, capture_output=True, check=True).stdout.split():
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).send_signal(number)

    @contextlib.contextmanager
    def cut_off(self, host):
        """Its packets vanish, as when a switch fails."""
        nft = ["ip", "netns", "exec", f"{self._prefix}-{host}", "nft"]
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }};"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        subprocess.run([*nft, f"table inet cut {{ {' '.join(chains)} }}"], check=True)
        yield
        subprocess.run([*nft, "delete table inet cut"], check=True)

    def _add(self, name):
        _ip(f"netns add {(namespace := f'{self._prefix}-{name}')}")
        self.callback(_ip, f"netns delete {namespace}")
        _ip(f"-n {namespace} link set lo up")
        return namespace
