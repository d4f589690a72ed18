import shutil
import subprocess

from runs.runtimes import bubblewrap
from runs.runtimes.job import Mount


def test_an_inner_sandbox_starts_after_the_host_has_replaced_a_file_that_it_shows(tmp_path):
    cache = shutil.copy("/etc/ld.so.cache", tmp_path)
    inner = bubblewrap.command(bubblewrap.options("/tmp", init=True, nesting="inner"), ["ls", "/etc/ld.so.cache"])
    flags = bubblewrap.options("/tmp", above=[Mount(cache, "/etc/ld.so.cache")], init=True, nesting="outer")
    outer = bubblewrap.command(flags, ["sh", "-c", 'echo started; read _; exec "$@"', "sh", *inner])
    with subprocess.Popen(outer, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "started\n"
        shutil.move(shutil.copy(cache, tmp_path / "new"), cache)
        assert child.communicate("\n")[0] == "/etc/ld.so.cache\n"
