"""Reading the files in infra/."""

import json
import os
import subprocess

import yaml

from tests.support import ROOT, require_program

INFRA = ROOT / "infra"
SECRETS = {
    name: f"test-{name.lower()}"
    for name in ("RAY_AUTH_TOKEN", "UNHAZE_API_TOKEN", "UNHAZE_POSTGRES_PASSWORD", "UNHAZE_S3_SECRET")
}


def load_yaml(name):
    return yaml.safe_load((INFRA / name).read_text())


def run_compose_config(*overrides, secrets=SECRETS):
    """`docker-compose config`, which needs no container engine."""
    command = [require_program("docker-compose"), f"--env-file={os.devnull}"]
    command += [f"--file={INFRA / name}" for name in ("compose.yaml", *overrides)]
    environment = {"PATH": os.environ["PATH"], **secrets}
    return subprocess.run(
        [*command, "config", "--format=json"], env=environment, capture_output=True, text=True, check=False
    )


def read_compose_services(*overrides):
    resolved = run_compose_config(*overrides)
    assert (resolved.returncode, resolved.stderr) == (0, "")
    return json.loads(resolved.stdout)["services"]
