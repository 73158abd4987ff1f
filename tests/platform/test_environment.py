import json
import os
import subprocess
import sys

from tests.support import ROOT
from unhaze.platform.environment import QUIET_ENVIRONMENT

# Records the environment at the moment of the first import of Ray or MLflow, and stops there.
SCRIPT = """
import json, os, sys
from unhaze.platform import cluster, mlflow_registry, resources, tracking
import unhaze.serve.server

class ImportRecorder:
    def find_spec(self, name, *_):
        if name in ("ray", "mlflow"):
            print(json.dumps(dict(os.environ)), flush=True)
            raise SystemExit

print(json.dumps(dict(os.environ)))
sys.meta_path.insert(0, ImportRecorder())
original_environment = dict(os.environ)
for start in (tracking.load_mlflow, cluster.open_ray_session().__enter__):
    os.environ.clear()
    os.environ.update(original_environment)
    try:
        start()
    except SystemExit:
        pass
"""


def test_telemetry_is_disabled_before_ray_or_mlflow_is_imported_and_no_earlier():
    environment = {name: value for name, value in os.environ.items() if name not in QUIET_ENVIRONMENT}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, cwd=ROOT, text=True)
    after_import, before_mlflow, before_ray = map(json.loads, output.splitlines())
    assert not after_import.keys() & QUIET_ENVIRONMENT.keys()
    assert before_mlflow.items() >= QUIET_ENVIRONMENT.items()
    assert before_ray.items() >= QUIET_ENVIRONMENT.items()
