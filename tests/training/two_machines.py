"""Run by `test_on_ray` in a network of its own: an S3 server, and two Ray nodes with private disks."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.cluster import TIMEOUT_SECONDS, build_node_environment, start_process, wait_for_text
from tests.s3 import build_s3_environment, create_bucket, start_seaweedfs
from tests.support import ROOT, create_hazy_scene
from tests.training.runs import STAGES, tiny
from unhaze import images

STORAGE, HEAD, OTHER = "10.77.0.254", "10.77.0.1", "10.77.0.2"


def run_shell(script, *launcher):
    subprocess.run([*launcher, "sh", "-ec", script], check=True)


def boot_machine(stack, address, disk, logs):
    """A machine on the switch, with an empty `disk` of its own. Returns what runs a command there."""
    log, cable = logs / f"{address}.boot", f"to{address.rpartition('.')[2]}"
    script = f"mount -t tmpfs disk {disk}; echo {{}} > ~/ray_bootstrap_config.yaml; echo up; exec sleep inf"
    machine = stack.enter_context(start_process(["unshare", "--net", "--mount", "sh", "-ec", script], log))
    wait_for_text(machine, log, "up")
    enter = ["nsenter", f"--target={machine.pid}", "--net", "--mount", "env", f"--chdir={disk}"]
    run_shell(f"ip link add {cable} type veth peer name eth0 netns {machine.pid}")
    run_shell(f"ip link set {cable} master switch up")
    run_shell(f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up", *enter)
    return enter


def start_node(stack, enter, address, logs, *options):
    command = [*enter, "ray", "start", "--block", f"--node-ip-address={address}", "--num-cpus=1", *options]
    log = logs / f"{address}.ray"
    wait_for_text(
        stack.enter_context(start_process([*command, f"--object-store-memory={2**28}"], log)),
        log,
        "Ray runtime started",
    )


def main(photos, logs):
    run_shell("ip link set lo up; ip link add switch type bridge; ip link set switch up")
    run_shell(f"ip address add {STORAGE}/24 dev switch")
    with ExitStack() as stack:
        (logs / "s3").mkdir()
        endpoint = stack.enter_context(start_seaweedfs(logs / "s3", STORAGE))
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")))
        os.environ.update(
            build_node_environment(
                disk, TMPDIR=str(disk), PYTHONUNBUFFERED="1", **build_s3_environment(endpoint)
            )
        )
        bucket = create_bucket(endpoint)
        for photo in photos.iterdir():
            (bucket / "data" / photo.name).write(photo.read_bytes())
        (bucket / "hazy" / "a.png").write(images.encode_pixels(create_hazy_scene(), "png"))

        head, other = (boot_machine(stack, address, disk, logs) for address in (HEAD, OTHER))
        start_node(stack, head, HEAD, logs, "--head")
        start_node(stack, other, OTHER, logs, f"--address={HEAD}:6379")

        submit = [
            *head,
            "ray",
            "job",
            "submit",
            "--address=http://127.0.0.1:8265",
            f"--working-dir={ROOT}",
            "--",
        ]
        options = [*tiny(bucket / "data", bucket / "run"), "--workers=2", "--register=dehazer"]
        subprocess.run(
            [*submit, "python", "pipelines/train_ipc.py", *options], check=True, timeout=2 * TIMEOUT_SECONDS
        )
        assert len((bucket / "run/depth-maps").list_keys()) == len(list(photos.iterdir()))
        for stage in STAGES:
            checkpoints = (bucket / "run/stages" / stage / "checkpoints").list_keys()
            assert checkpoints == ["step-000000010.pt", "step-000000020.pt"]

        dehaze = ["dehaze", str(bucket / "hazy"), "-o", str(bucket / "clear"), "--model=models:/dehazer/1"]
        subprocess.run([*head, sys.executable, "-m", "unhaze", *dehaze], check=True, timeout=TIMEOUT_SECONDS)
        dehazed = images.decode((bucket / "clear" / "a.png").read()).pixels
        assert dehazed.shape == create_hazy_scene().shape
        assert (dehazed != create_hazy_scene()).any()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
