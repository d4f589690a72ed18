"""The operator's file, and the software that a cluster's nodes must have."""

import pytest

from runs.runtimes.clusters.definition import BadClusters, read_clusters
from runs.runtimes.folder import JobError
from workers.clusters.software import require_software, software_versions

FILE = '[h100]\nscheduler = "slurm"\nfolder = "/scratch"\nprice_per_gpu_hour = 2.10\n'


@pytest.mark.parametrize("saved", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_price_is_read_exactly_however_the_file_was_saved(tmp_path, saved):
    (file := tmp_path / "clusters.toml").write_bytes(saved)

    assert str(read_clusters(file)["h100"].price_per_gpu_hour) == "2.1"


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (FILE.encode("utf-16"), "is not TOML in UTF-8"),
        (FILE.replace("2.10", '"2,10"').encode(), "price_per_gpu_hour: Input should be a valid decimal"),
        (FILE.replace("/scratch", "~/scratch").encode(), "must be an absolute path"),
        (f"{FILE}max_node = 4".encode(), "max_node: Extra inputs are not permitted"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, saved, words):
    (file := tmp_path / "clusters.toml").write_bytes(saved)

    with pytest.raises(BadClusters, match=words):
        read_clusters(file)


def test_a_node_with_other_libraries_names_them():
    with pytest.raises(JobError, match=r"software, but trl is \S+ there and 0\.1 on the worker\.$"):
        require_software(software_versions() | {"trl": "0.1"})
