import platform
import subprocess
import sys

import pytest

from unhaze import threads

_COUNT_FAULTS = """
import resource, threading
from unhaze.threads import reuse_freed_memory

def count_faults():
    bytearray(48 * 2**20)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(48 * 2**20)
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

reuse_freed_memory()
threading.Thread(target=count_faults).start()
"""


def test_a_freed_buffer_is_reused_without_page_faults():
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split("."))) < (2, 35):
        pytest.skip("needs glibc 2.35")
    assert int(subprocess.check_output([sys.executable, "-c", _COUNT_FAULTS])) < 20


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param("0::/", {"cpu.max": "200000 100000"}, 2, id="version 2"),
        pytest.param("0::/", {"cpu.max": "max 100000"}, 64, id="no quota"),
        pytest.param("0::/", {"cpu.max": "25000 100000"}, 1, id="a quarter of a core"),
        pytest.param(
            "0::/pod/app",
            {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"},
            3,
            id="an ancestor",
        ),
        pytest.param(
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
            id="version 1, mounted as the root",
        ),
        pytest.param(
            "4:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            64,
            id="version 1, no quota",
        ),
    ],
)
def test_the_core_count_follows_the_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.count_usable_cores() == expected
