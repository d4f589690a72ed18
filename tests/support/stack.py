"""A real `heldout up`: Postgres, Redis, the web server and a Celery worker, each a process that a test may kill."""

import contextlib
import json
import os
import re
import shutil
import signal
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg

from console.services.folder import Addresses, DataFolder
from console.services.service import kill_group
from console.services.supervision import RECORD
from tests.support.commands import HELDOUT, Foreground, run_command, shell_environment
from tests.support.live_api import LiveApi
from tests.support.waiting import wait_until

SIGN_IN_LINK = re.compile(r"http\S+/sign-in/\S+")


def sign_in(session, link):
    """Opens a sign-in link in a `requests` session and presses its button. Returns the page that this leads to."""
    page = session.get(link)
    page.raise_for_status()
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.text)[1]
    landing = session.post(link, {"csrfmiddlewaretoken": token})
    landing.raise_for_status()
    return landing


class Stack:
    """A `part` is "postgres", "redis", "web", "worker" or, with --no-worker, "reconciler"."""

    def __init__(self, folder, args=(), env=None):
        self.folder = Path(folder)
        self.args = args
        self.env = shell_environment(folder, **env or {})
        self.program = HELDOUT
        self.commands = []
        self.url = None

    def start(self, *args, command="up"):
        """Start `heldout up`, or start it again on the same folder and port, and wait until it is ready."""
        port = urlsplit(self.url).port if self.url else 0
        self.process = self.foreground(command, "--port", port, *self.args, *args)
        self.sign_in_link = self.process.wait_for(lambda: SIGN_IN_LINK.search(self.process.output))[0]
        return self.connect()

    def connect(self):
        connection = json.loads((self.folder / "connection.json").read_text())
        self.url, self.token = connection["url"], connection["token"]
        self.api = LiveApi(self.url, self.token)
        return self

    def stop(self):
        """Press Ctrl-C, and return the exit status."""
        self.process.ctrl_c()
        return self.process.wait(180)

    def heldout(self, *args, env=None, **options):
        """Run a `heldout` command against this console, to its end."""
        return run_command(self.program, *args, env={**self.env, **(env or {})}, **options)

    def foreground(self, *args, env=None):
        log = self.folder.with_name(f"{self.folder.name}-{args[0]}-{len(self.commands)}.log")
        self.commands.append(Foreground(*args, env={**self.env, **(env or {})}, log=log, program=self.program))
        return self.commands[-1]

    def start_worker(self, *args, env=None):
        """One more worker, once it is online. Nothing restarts it."""
        worker = self.foreground("worker", *args, env=env)
        worker.name = worker.wait_for(lambda: re.search(r"Starting worker (\S+)\. ", worker.output))[1]
        online = "SELECT 1 FROM runs_worker WHERE name = %s AND heartbeat_at > to_timestamp(%s)"
        started = psutil.Process(worker.pid).create_time()
        worker.wait_for(lambda: self.sql(online, worker.name, started))
        return worker

    def add_user(self, name, team="default", role="member"):
        """The API as that user."""
        added = self.heldout("adduser", name, "--team", team, "--role", role)
        assert added.returncode == 0, added.stderr
        return LiveApi(self.url, added.stdout.splitlines()[-1])

    def sql(self, query, *values):
        folder = DataFolder(self.folder)
        url = Addresses(**json.loads(folder.read("addresses.json"))).database(folder)
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(query, values or None)
            return cursor.fetchall() if cursor.description else []

    def pid(self, part):
        """None between a part's death and its restart."""
        return json.loads((self.folder / RECORD).read_text()).get(part, {}).get("pid")

    def kill(self, part):
        """SIGKILL a part, and wait until `heldout up` has started another. That one may not be ready yet."""
        with self.outage(part):
            pass

    @contextlib.contextmanager
    def outage(self, part):
        """SIGKILL a part and keep it down, by pausing the `heldout up` that would restart it."""
        pid = self.pid(part)
        self.process.send_signal(signal.SIGSTOP)
        try:
            # Each of Postgres's helpers leads a group of its own.
            _kill(psutil.Process(pid).children() if part == "postgres" else [])
            kill_group(pid)
            wait_until(lambda: not is_alive(pid), what=f"{part} to die")
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
        self.process.wait_for(lambda: self.pid(part) not in (pid, None))

    def processes(self):
        """Every living process that works in the data folder or was told of it: services, supervisors and jobs."""
        places = (self.folder, DataFolder(self.folder).scratch)
        found = []
        for process in psutil.process_iter(["cwd", "environ", "status"]):
            cwd, environment = Path(process.info["cwd"] or "/"), process.info["environ"] or {}
            ours = environment.get("HELDOUT_DATA_DIR") == str(self.folder) or any(map(cwd.is_relative_to, places))
            if ours and process.info["status"] != psutil.STATUS_ZOMBIE and process.pid != os.getpid():
                found.append(process)
        return found

    def logs(self):
        files = [*(command.log for command in self.commands), *sorted(self.folder.glob("logs/*.log"))]
        return "\n".join(f"--- {file.name}\n{file.read_text(errors='replace')[-2500:]}" for file in files)

    def destroy(self):
        for command in self.commands:
            command.kill()
            command.wait()
        # Postgres gives its shared memory back only when it ends in good order.
        with contextlib.suppress(OSError):
            if postgres := self.pid("postgres"):
                os.kill(postgres, signal.SIGQUIT)
                wait_until(lambda: not is_alive(postgres), what="Postgres to end")
        wait_until(lambda: not _kill(self.processes()), what="the console's processes to end")
        for place in (self.folder, DataFolder(self.folder).scratch):
            shutil.rmtree(place, ignore_errors=True)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return processes
