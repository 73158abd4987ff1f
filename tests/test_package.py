"""The installed package, outside the checkout and with no network.

PyTorch alone takes gigabytes, so each new environment borrows this one's dependencies, but not its unhaze.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import unhaze
from tests.cluster import TIMEOUT_SECONDS
from tests.serve.support import create_photo, start_server_process
from tests.support import ROOT, require_program
from unhaze.errors import EXTRAS

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DATA = [
    *(f"weights/{name}/model.safetensors" for name in ("ipc", "ipc-fast", "selfpromer", "depth")),
    *("samples/china.jpg", "samples/CREDITS.md", "serve/page/index.html"),
]


def test_every_dependency_has_a_lower_bound_that_its_pin_meets():
    lines = (ROOT / "constraints.txt").read_text().split()
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    extras = PROJECT["optional-dependencies"]
    for text in PROJECT["dependencies"] + extras["heic"] + extras["hub"] + extras["postgres"]:
        requirement = Requirement(text)
        assert {bound.operator for bound in requirement.specifier} - {"<"} == {">="}, text
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, text
    assert {canonicalize_name(name) for name in extras["dev"]} <= set(pins)


def test_the_error_for_a_missing_extra_names_its_packages():
    for extra, packages in EXTRAS.items():
        assert packages.split() == [
            Requirement(text).name for text in PROJECT["optional-dependencies"][extra]
        ]


def test_the_version_is_the_same_everywhere():
    assert f"\nversion: {unhaze.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {unhaze.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def run_process(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Installation:
    """A new environment in `directory`, with unhaze from `source`."""

    def __init__(self, source, directory):
        self.directory = directory
        venv.create(directory / "venv")
        [packages] = (directory / "venv").glob("lib/*/site-packages")
        # Python reads no .pth file in a directory that a .pth file adds, so the editable install stays out.
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        python = directory / "venv/bin/python"
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
        run_process(python, "-m", "pip", "install", *offline, source, cwd=directory)
        self.package = Path(
            run_process(python, "-c", "import unhaze; print(unhaze.__path__[0])", cwd=directory).strip()
        )
        assert self.package == packages / "unhaze"
        (directory / "photos").mkdir()
        (directory / "photos/a.jpg").write_bytes(create_photo())

    @property
    def command(self):
        """`unhaze`, in a network namespace that has only loopback."""
        isolate = [require_program("unshare"), "--net", "--map-root-user"]
        if subprocess.run([*isolate, "true"], capture_output=True, check=False).returncode:
            pytest.skip("this user may not make network namespaces")
        loopback = f'{require_program("ip")} link set lo up && exec "$@"'
        return [*isolate, "sh", "-c", loopback, "sh", self.directory / "venv/bin/unhaze"]

    def run_unhaze(self, *arguments):
        return run_process(*self.command, *arguments, cwd=self.directory)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_process(
        sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={directory}", cwd=ROOT
    )
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return Installation(wheel, tmp_path_factory.mktemp("installed"))


def test_the_wheel_holds_one_package_with_its_data_and_licences(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata_directory = f"unhaze-{unhaze.__version__}.dist-info"
    assert {name.partition("/")[0] for name in names} == {"unhaze", metadata_directory}
    assert names >= {*(f"unhaze/{name}" for name in DATA), f"{metadata_directory}/licenses/NOTICE"}


@pytest.mark.slow
def test_the_wheel_dehazes_and_runs_the_demo_and_a_bulk_job(installed):
    installed.run_unhaze("demo")
    installed.run_unhaze("dehaze", "photos", "-o", "one")
    installed.run_unhaze("bulk", "photos", "many")
    for result in ("demo/before-after.jpg", "one/a.jpg", "many/a.jpg"):
        assert (installed.directory / result).read_bytes().startswith(b"\xff\xd8")


@pytest.mark.slow
def test_the_wheel_trains(installed, clear_photos):
    installed.run_unhaze("train", "ipc", "--preset=tiny", "--data", clear_photos, "--out=run")
    assert (installed.directory / "run/model/model.safetensors").exists()


@pytest.mark.slow
def test_the_wheel_serves(installed):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with start_server_process(
        installed.directory, command=installed.command, environment=environment
    ) as server:
        enter_namespace = [require_program("nsenter"), f"--target={server.process.pid}", "--user", "--net"]
        curl = [
            *enter_namespace,
            "--preserve-credentials",
            require_program("curl"),
            "--noproxy",
            "*",
            "--fail",
        ]
        assert "<title>unhaze</title>" in run_process(*curl, server.url, cwd=installed.directory)
        upload = ["--form", "image=@photos/a.jpg", "--output", "served.jpg"]
        run_process(*curl, *upload, f"{server.url}/v1/dehaze", cwd=installed.directory)
    assert (installed.directory / "served.jpg").read_bytes().startswith(b"\xff\xd8")


@pytest.mark.slow
def test_pip_installs_the_last_commit_from_git(tmp_path):
    require_program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    installed = Installation(f"git+{ROOT.as_uri()}", tmp_path)
    assert [name for name in DATA if not (installed.package / name).exists()] == []
    installed.run_unhaze("dehaze", "photos", "-o", "out")
    assert (tmp_path / "out/a.jpg").read_bytes().startswith(b"\xff\xd8")
