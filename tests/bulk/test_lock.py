import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from unhaze.errors import StorageError
from unhaze.pipelines.bulk import lock
from unhaze.pipelines.bulk.lock import DestinationLock
from unhaze.storage import Location


@pytest.fixture(params=["disk", "bucket"])
def directory(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.05)
    return (
        request.getfixturevalue("bucket") if request.param == "bucket" else Location.parse(tmp_path)
    ) / "_unhaze"


def create_lock(directory, host=None):
    with patch("socket.gethostname", return_value=host or "local"):
        return DestinationLock(directory, print_note=print)


def write_abandoned_lease(directory, **changes):
    with create_lock(directory):
        lease = json.loads((directory / "lock/000001").read())
    (directory / "lock/000001").write(json.dumps(lease | changes).encode())


@pytest.mark.parametrize("host", ["local", "node-7"])
def test_second_run_is_refused_with_the_name_of_the_first(directory, host):
    with create_lock(directory, host) as first_lock:
        with pytest.raises(StorageError, match=f"process {os.getpid()} on {host}, .* is writing to"):
            create_lock(directory).__enter__()
        first_lock.raise_if_lost(refresh=True)
    assert directory.list_keys() == []


def test_dead_run_on_this_host_does_not_delay_the_next(directory, capsys):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        process.wait()
    write_abandoned_lease(directory, pid=process.pid)
    with create_lock(directory):
        assert directory.list_keys() == ["lock/000002"]
    assert capsys.readouterr().out == ""


def test_one_of_several_runs_takes_over_an_expired_lease(directory, monkeypatch, capsys):
    write_abandoned_lease(directory, host="node-7")
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 1)
    locks = [create_lock(directory) for _ in range(4)]
    barrier = threading.Barrier(len(locks), timeout=60)

    def try_lock(contender):
        try:
            with contender:
                barrier.wait()
        except StorageError:
            barrier.wait()
            return False
        return True

    with ThreadPoolExecutor(len(locks)) as executor:
        assert sum(executor.map(try_lock, locks)) == 1
    assert "on node-7" in capsys.readouterr().out


def test_run_that_was_replaced_stops_and_leaves_the_new_lease(directory):
    with create_lock(directory) as suspended_lock:
        (directory / "lock/000002").write(b"{}")
        with pytest.raises(StorageError, match="taken over"):
            suspended_lock.raise_if_lost(refresh=True)
    assert "lock/000002" in directory.list_keys()
