"""What can be checked in infra/ with no container engine and no Kubernetes."""

import re
import shlex

import kubernetes_validate
import pytest
import typer.main
import yaml

from tests.infra.files import INFRA, SECRETS, load_yaml, read_compose_services, run_compose_config
from tests.support import ROOT
from unhaze.cli import app
from unhaze.config import from_dict
from unhaze.platform.environment import QUIET_ENVIRONMENT
from unhaze.serve.config import ServeConfig
from unhaze.serve.gate import PROXY_ENVIRONMENT
from unhaze.serve.server import TUNING

DOCKERFILE = (INFRA / "Dockerfile").read_text()
SERVICE = load_yaml("kuberay/service.yaml")["spec"]
CLUSTERS = {"cluster": load_yaml("kuberay/cluster.yaml")["spec"], "service": SERVICE["rayClusterConfig"]}
SERVE_CONFIGS = {"serve.yaml": load_yaml("serve.yaml"), "service": yaml.safe_load(SERVICE["serveConfigV2"])}


def parse_command(words):
    """Raises unless `unhaze` or `ray` takes these arguments. Nothing is run."""
    from ray.scripts.scripts import cli

    program, name, *arguments = words
    commands = {"unhaze": typer.main.get_command(app), "ray": cli}[program].commands
    return commands[name].make_context(name, arguments).params


def test_both_images_run_unprivileged_and_quiet():
    stages = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))
    for target in ("cpu", "cuda"):
        assert re.findall(r"^USER (\w+)", stages[target], re.MULTILINE) == ["1000"]
    settings = shlex.split(re.search(r"^ENV (.*)", stages["base"].replace("\\\n", ""), re.MULTILINE)[1])
    environment = dict(setting.split("=", 1) for setting in settings)
    assert environment.items() >= (QUIET_ENVIRONMENT | {"RAY_AUTH_MODE": "token"}).items()
    assert f"> {environment['HOME']}/ray_bootstrap_config.yaml" in stages["base"]
    for sources in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE):
        assert all((ROOT / source).exists() for source in sources.split())


@pytest.mark.parametrize("overrides", [[], ["compose.gpu.yaml"]])
def test_compose_publishes_on_loopback_and_runs_commands_that_exist(overrides):
    services = read_compose_services(*overrides)
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 4
    assert parse_command(services["ray-head"]["command"])["head"]
    assert parse_command(services["ray-worker"]["command"])["address"] == "ray-head:6379"
    assert not parse_command(services["serve"]["command"])["no_auth"]


@pytest.mark.parametrize("overrides", [[], ["compose.gpu.yaml"]])
def test_compose_builds_each_image_once_and_pulls_none_of_them(overrides):
    services = [
        service for service in read_compose_services(*overrides).values() if "unhaze:" in service["image"]
    ]
    builders = [service for service in services if "build" in service]
    assert sorted(service["image"] for service in builders) == sorted(
        {service["image"] for service in services}
    )
    assert {service["pull_policy"] for service in services} == {"never"}
    for service in builders:
        assert service["image"] == f"unhaze:{service['build']['target']}"
        assert f" AS {service['build']['target']}\n" in DOCKERFILE


def test_the_images_have_a_compiler_for_torch_compile():
    assert "g++" in re.search(r"apt-get install (.*?)&&", DOCKERFILE)[1].split()


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_secret(secret):
    refused = run_compose_config(secrets=SECRETS | {secret: ""})
    assert refused.returncode and secret in refused.stderr


@pytest.mark.parametrize("config", SERVE_CONFIGS.values(), ids=SERVE_CONFIGS)
def test_ray_parses_the_serve_configs_and_they_install_the_middleware(config):
    from ray.serve.schema import ServeDeploySchema

    assert set(config) <= set(ServeDeploySchema.model_fields)  # the schema ignores a misspelt key
    parsed = ServeDeploySchema.model_validate(config)
    assert parsed.controller_options.runtime_env["env_vars"].items() >= (PROXY_ENVIRONMENT | TUNING).items()
    assert from_dict(ServeConfig, parsed.applications[0].args).models == ServeConfig.models


def test_the_serve_config_listens_on_loopback_and_the_service_has_a_token_on_every_node():
    assert SERVE_CONFIGS["serve.yaml"]["http_options"]["host"] == "127.0.0.1"
    for group in (CLUSTERS["service"]["headGroupSpec"], *CLUSTERS["service"]["workerGroupSpecs"]):
        [token] = group["template"]["spec"]["containers"][0]["env"]
        assert token["name"] == "UNHAZE_API_TOKEN" and not token["valueFrom"]["secretKeyRef"].get("optional")


@pytest.mark.parametrize("cluster", CLUSTERS.values(), ids=CLUSTERS)
def test_kuberay_clusters_are_closed_and_their_pods_fit_the_kubernetes_schema(cluster):
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        flags = [f"--{key}={value}".removesuffix("=true") for key, value in group["rayStartParams"].items()]
        parse_command(["ray", "start", *flags])


@pytest.mark.parametrize("name", ["train-job", "bulk-job"])
def test_kuberay_jobs_run_commands_that_exist_on_the_cluster(name):
    job = load_yaml(f"kuberay/{name}.yaml")["spec"]
    assert job["clusterSelector"] == {"ray.io/cluster": load_yaml("kuberay/cluster.yaml")["metadata"]["name"]}
    assert parse_command(shlex.split(job["entrypoint"]))["device"] == "cuda"
