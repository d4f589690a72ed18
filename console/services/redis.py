"""The embedded Redis or Valkey. It saves nothing: it carries only wake-ups, which the reconciler sends again."""

import shutil
import subprocess

import redis

from console.services.service import Service


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class Redis(Service):
    name = "redis"
    title = "Redis"

    def start(self) -> subprocess.Popen[bytes]:
        sockets = self.folder.prepare_sockets()
        options = ["--port", "0", "--unixsocket", str(sockets / "redis"), "--unixsocketperm", "600", "--save", ""]
        # It holds a few wake-ups, and has no need to tidy up ten times a second.
        return self.spawn([find_redis() or "redis-server", *options, "--hz", "2"], cwd=sockets)

    def is_ready(self) -> bool:
        try:
            with redis.Redis.from_url(f"unix://{self.folder.sockets}/redis", socket_timeout=3) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False
