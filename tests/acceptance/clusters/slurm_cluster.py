"""A Slurm of the tests' own: Debian's daemons, unpacked, with a controller and two nodes on a private network.

Each node has its own network, processes and host name. Nothing there can reach this machine's network, so jobs get to
the console only through the HTTPS proxy that `reach` opens.
"""

import contextlib
import ctypes
import os
import select
import shlex
import socket
import ssl
import subprocess
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from runs.runtimes.environment import worker_model_cache
from scripts.install_programs import UNPACKED, Program, from_unpacked_debian
from tests.support.waiting import wait_until

SLURM = Program("sbatch", ("slurmctld", "slurmd", "slurm-client"), "usr/bin/sbatch", None)
LIBRARIES = UNPACKED / "usr/lib" / str(sysconfig.get_config_var("MULTIARCH"))
CONTROLLER, NODES = "10.213.0.1", {"node1": "10.213.0.11", "node2": "10.213.0.12"}
CLONE_NEWNET = 0x40000000
CONFIGURATION = """
ClusterName=tests
SlurmctldHost=controller({controller})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge/socket
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
ReturnToService=2
SlurmdTimeout=20
NodeName=node1 NodeAddr={node1} CPUs=2 Gres=gpu:scripted:2
NodeName=node2 NodeAddr={node2} CPUs=2 Gres=gpu:scripted:2
PartitionName=training Nodes=ALL Default=YES MaxTime=2-0
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class SlurmCluster:
    name = "slurm"

    def __init__(self, folder):
        self.folder, self.shared, self.programs = folder, folder / "shared", folder / "bin"
        self.worker_env = {"PATH": f"{self.programs}:{os.environ['PATH']}", "HELDOUT_ALLOWED_HOSTS": CONTROLLER}
        self._running, self._networks = {}, {}
        self._closing = contextlib.ExitStack()
        self._variables = {
            "HOME": str(folder),
            "PATH": f"{UNPACKED}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LD_LIBRARY_PATH": f"{LIBRARIES}:{LIBRARIES}/slurm-wlm",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("Slurm's daemons and their private network need root.")
        if not (UNPACKED / SLURM.path).exists():
            from_unpacked_debian([SLURM])
        with self._closing:
            self._configure()
            self._make_network()
            self._start_controller()
            self.restore()
            self._closing = self._closing.pop_all()
        return self

    def __exit__(self, *_):
        self._closing.close()

    @property
    def definition(self):
        return {
            "scheduler": "slurm",
            "partition": "training",
            "folder": str(self.shared),
            "cpus_per_gpu": 1,
            "max_nodes": 2,
            "price_per_gpu_hour": "3.60",
            "env": {"HF_HUB_OFFLINE": "1", "SSL_CERT_FILE": str(self.folder / "proxy.pem"), **worker_model_cache()},
        }

    def reach(self, url):
        """The address at which nodes reach a console that listens on this machine's loopback."""
        key, certificate = self.folder / "proxy.key", self.folder / "proxy.pem"
        request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate]
        self._run(*request, "-subj", "/CN=console", "-addext", f"subjectAltName=IP:{CONTROLLER}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        with ThreadPoolExecutor(1) as thread:
            listener = self._closing.enter_context(thread.submit(self._listen_inside).result())
        threading.Thread(target=_serve, args=[listener, context, urlsplit(url).port], daemon=True).start()
        return f"https://{CONTROLLER}:{listener.getsockname()[1]}"

    # What the lifecycle tests ask of any cluster.

    def jobs(self):
        """Those that are waiting or have a process."""
        return self.slurm("squeue", "--noheader", "--partition=training", "--format=%i").split()

    def preempt(self, job_id):
        self.slurm("scontrol", "requeue", job_id)

    def kill_node(self, rank):
        self._end(list(NODES)[rank])

    def start_nodes(self):
        for name in NODES.keys() - self._running.keys():
            daemon = [self.programs / "slurmd", "-D", "-N", name, "-d", self.programs / "slurmstepd"]
            self._start_host(name, daemon)

    def restore(self):
        self.start_nodes()
        self.unblock()
        wait_until(lambda: self.slurm("sinfo", "-h", "-p", "training", "-o", "%D %T") == "2 idle\n", what=self.logs)

    def block(self):
        self.slurm("scontrol", "update", "PartitionName=training", "State=DOWN")

    def unblock(self):
        self.slurm("scontrol", "update", "PartitionName=training", "State=UP")

    def leftovers(self):
        return [*self.jobs(), *self.shared.glob("*.out")]

    def logs(self):
        files = [*self.folder.glob("*.log"), *self.shared.glob("*.out")]
        return "\n".join(f"--- {file.name}\n{file.read_text(errors='replace')[-2500:]}" for file in files)

    # As its administrator.

    def slurm(self, program, *words):
        return self._run(self.programs / program, *words)

    def wrap(self, program, script):
        """Puts lines of shell in place of a command of the worker's. They call the real one as `real`."""
        variables = shlex.join(f"{name}={value}" for name, value in self._variables.items())
        real = shlex.join([*self._inside("controller"), "env"]) + f" {variables} {UNPACKED}/usr/bin/{program}"
        draft = self.programs / f".{program}"
        draft.write_text(f'#!/bin/sh\nreal() {{ {real} "$@"; }}\n{script}\n')
        draft.chmod(0o755)
        draft.replace(self.programs / program)

    def _configure(self):
        for name in ("shared", "bin", "state", "munge"):
            (self.folder / name).mkdir(mode=0o755)
        # A daemon looks at its own name, and under Debian's it ignores GPUs.
        for daemon in ("slurmctld", "slurmd", "slurmstepd"):
            (self.programs / daemon).symlink_to(UNPACKED / f"usr/sbin/{daemon}-wlm")
        places = {"folder": self.folder, "plugins": LIBRARIES / "slurm-wlm", "controller": CONTROLLER}
        (self.folder / "slurm.conf").write_text(CONFIGURATION.format(**places, **NODES))
        # Slurm hands out GPUs by their device files, and never opens them.
        for number, device in enumerate(("/dev/null", "/dev/zero")):
            (self.folder / f"gpu{number}").symlink_to(device)
        (self.folder / "gres.conf").write_text(
            f"Name=gpu Type=scripted File={self.folder}/gpu[0-1] Flags=nvidia_gpu_env\n"
        )
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        names = {"localhost": "127.0.0.1", "controller": CONTROLLER, **NODES}
        (self.folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))

    def _make_network(self):
        for name in ("controller", *NODES):
            holder = self._spawn(f"network of {name}", "unshare", "--net", "sleep", "infinity")
            wait_until(lambda holder=holder: psutil.Process(holder.pid).name() == "sleep")
            self._networks[name] = holder.pid
            self._ip(name, "link set lo up")
        self._ip("controller", "link add hub type bridge", f"address add {CONTROLLER}/24 dev hub", "link set hub up")
        for name, address in NODES.items():
            pair = f"link add {name} type veth peer name eth0 netns {self._networks[name]}"
            self._ip("controller", pair, f"link set {name} master hub up")
            self._ip(name, f"address add {address}/24 dev eth0", "link set eth0 up")
        for program in ("sbatch", "squeue", "scancel", "scontrol", "sinfo"):
            self.wrap(program, 'real "$@"')

    def _start_controller(self):
        munge = self.folder / "munge"
        self._run(UNPACKED / "usr/sbin/mungekey", "--create", f"--keyfile={munge}/key")
        files = (f"--{name}-file={munge}/{name}" for name in ("key", "pid", "seed"))
        self._spawn(
            "munged", UNPACKED / "usr/sbin/munged", "--foreground", "--force", f"--socket={munge}/socket", *files
        )
        wait_until((munge / "socket").exists, what=self.logs)
        self._start_host("controller", [self.programs / "slurmctld", "-D"])
        ping = [self.programs / "scontrol", "ping"]
        wait_until(lambda: b"is UP" in subprocess.run(ping, capture_output=True).stdout, what=self.logs)

    def _start_host(self, name, daemon):
        """All of a host's processes die with the first, as in a power cut."""
        boot = f'hostname {name} && mount --bind {self.folder}/hosts /etc/hosts && {{ "$@" & wait; }}'
        apart = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._spawn(name, *self._inside(name), *apart, "bash", "-c", boot, "bash", *daemon)

    def _inside(self, name):
        return ["nsenter", f"--net=/proc/{self._networks[name]}/ns/net"]

    def _ip(self, host, *commands):
        for command in commands:
            self._run(*self._inside(host), "ip", *command.split())

    def _listen_inside(self):
        """Moves only the calling thread. A socket stays in the network that it was made in."""
        with open(f"/proc/{self._networks['controller']}/ns/net") as network:  # noqa: PTH123
            assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
        return socket.create_server((CONTROLLER, 0))

    def _run(self, *command):
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout

    def _spawn(self, name, *command):
        with (self.folder / f"{name}.log").open("ab") as log:
            # It ends with the tests, however they end.
            self._running[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *command], cwd=self.folder, env=self._variables, stdout=log, stderr=log
            )
        self._closing.callback(self._end, name)
        return self._running[name]

    def _end(self, name):
        if process := self._running.pop(name, None):
            process.kill()
            process.wait()


def _serve(listener, context, port):
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_relay, args=[listener.accept()[0], context, port], daemon=True).start()


def _relay(plain, context, port):
    with (
        contextlib.suppress(OSError),
        context.wrap_socket(plain, server_side=True) as node,
        socket.create_connection(("127.0.0.1", port)) as console,
    ):
        other = {node: console, console: node}
        # A read takes a whole TLS record, so nothing stays buffered where `select` cannot see it.
        while data := (source := select.select(other, [], [])[0][0]).recv(65536):
            other[source].sendall(data)
