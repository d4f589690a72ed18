"""Code as an archive and from git."""

import io
import stat
import subprocess
import tarfile
import zipfile

import pytest

from runs.protocol.spec import Code, StoredFile
from runs.runtimes.archives import unpack
from runs.runtimes.folder import JobError


def tar_of(*entries):
    """An entry is (name, bytes), or (name, type, target) for a link."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        for name, content, *target in entries:
            entry = tarfile.TarInfo(name)
            entry.mode = 0o4755
            if target:
                entry.type, entry.linkname = content, target[0]
            else:
                entry.size = len(content)
            tar.addfile(entry, None if target else io.BytesIO(content))
    return data.getvalue()


def zip_of(*entries, mode=stat.S_IFREG | 0o644):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as zipped:
        for name, content in entries:
            entry = zipfile.ZipInfo(name)
            entry.external_attr, entry.compress_type = mode << 16, zipfile.ZIP_DEFLATED
            zipped.writestr(entry, content)
    return data.getvalue()


@pytest.fixture
def unpacked(tmp_path):
    def unpack_bytes(data):
        (tmp_path / "archive").write_bytes(data)
        (tmp_path / "work").mkdir()
        unpack(tmp_path / "archive", tmp_path / "work", limit_mb=1)
        return tmp_path / "work"

    return unpack_bytes


def test_a_tar_keeps_its_inner_links_and_the_right_to_execute_but_not_setuid(unpacked):
    links = [("latest", tarfile.SYMTYPE, "src/run.sh"), ("copy", tarfile.LNKTYPE, "./src/run.sh")]
    work = unpacked(tar_of(("./src/run.sh", b"echo"), *links))
    assert (work / "latest").read_bytes() == (work / "copy").read_bytes() == b"echo"
    assert stat.S_IMODE((work / "src/run.sh").stat().st_mode) == 0o755


def test_a_zip_from_windows_unpacks(unpacked):
    assert (unpacked(zip_of(("src\\données.py", b"pass"))) / "src" / "données.py").read_bytes() == b"pass"


REFUSED = {
    "dots": (tar_of(("../escaped", b"x")), "outside the run's folder"),
    "dots in a zip": (zip_of(("a\\..\\..\\escaped", b"x")), "outside the run's folder"),
    "link": (tar_of(("up", tarfile.SYMTYPE, "..")), "leaves the run's folder"),
    "link in a zip": (zip_of(("up", b".."), mode=stat.S_IFLNK), "leaves the run's folder"),
    "chain of links": (tar_of(("a", tarfile.SYMTYPE, "."), ("b", tarfile.SYMTYPE, "a/..")), "leaves the run's folder"),
    "file behind a link": (tar_of(("up", tarfile.SYMTYPE, ".."), ("up/escaped", b"x")), "could not be unpacked"),
    "link behind a link": (tar_of(("up", tarfile.SYMTYPE, ".."), ("up/escaped", tarfile.SYMTYPE, "x")), "unpacked"),
    "hard link": (tar_of(("copy", tarfile.LNKTYPE, "../archive")), "outside the run's folder"),
    "bomb": (zip_of(("zeros", bytes(3 * 2**20))), "larger than the disk quota of 1 MiB"),
    "cut short": (zip_of(("a", b"x"))[:-10], "cut short"),
    "empty": (b"", "not a zip or tar"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_archive_that_is_unsafe_or_broken_is_refused_with_the_cause(unpacked, tmp_path, case):
    data, cause = REFUSED[case]
    with pytest.raises(JobError, match=cause):
        unpacked(data)
    assert {path.name for path in tmp_path.iterdir()} == {"archive", "work"}


def test_an_absolute_name_is_refused_and_the_job_never_starts(keep, tmp_path):
    (tmp_path / "code.tgz").write_bytes(tar_of((str(tmp_path / "escaped"), b"x")))
    code = Code(archive=StoredFile(path="code.tgz", key="", sha256="", size=0))
    ending = keep("true", code=code, archive=tmp_path / "code.tgz").wait()
    assert ("outside the run's folder" in ending.failure, ending.exit_code) == (True, None)
    assert not (tmp_path / "escaped").exists()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Its path, and the commits of a tagged first version and of the second, which is on main."""
    path, commits = tmp_path_factory.mktemp("repository"), []

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *identity, *words], cwd=path, check=True, capture_output=True, text=True).stdout

    git("init", "--initial-branch=main")
    for version in ("first", "second"):
        (path / "version").write_text(version)
        git("add", "version")
        git("commit", "-m", version)
        commits.append(git("rev-parse", "HEAD").strip())
    git("tag", "-a", "-m", "v1", "v1", commits[0])
    return path, commits


@pytest.mark.parametrize(("ref", "index"), [(None, 1), ("v1", 0), ("short hash", 0)])
def test_git_code_is_checked_out_and_its_commit_recorded(keep, repository, ref, index):
    path, commits = repository
    job = keep(
        "cat version", code=Code(git_url=f"file://{path}", git_ref=commits[0][:9] if ref == "short hash" else ref)
    )
    job.wait()
    assert (job.log, job.provenance["code"]["commit"]) == (["first", "second"][index], commits[index])


def test_a_missing_ref_is_named(keep, repository):
    job = keep("true", code=Code(git_url=str(repository[0]), git_ref="mian"))
    assert job.wait().failure == "The repository has no branch, tag or commit named 'mian'."


def test_code_for_a_sandbox_cannot_come_from_the_workers_files(keep, repository):
    job = keep("true", runtime="bubblewrap", code=Code(git_url=f"file://{repository[0]}"))
    assert "transport 'file' not allowed" in job.wait().failure
