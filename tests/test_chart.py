"""What the chart renders, against the service's real settings. `make check-chart` installs it."""

import shutil
import subprocess

import pytest
import yaml

from gradsight.app.settings import Settings
from support import ROOT

CHART = ROOT / "deploy/chart"
HELM = shutil.which("helm", path=ROOT / ".venv/linters/bin")

pytestmark = pytest.mark.skipif(HELM is None, reason="`make lint-container` installs helm")


def template(*flags):
    return subprocess.run([HELM, "template", "a", CHART, *flags], capture_output=True, text=True)


def rendered(*flags):
    done = template(*flags)
    assert done.returncode == 0, done.stderr
    documents = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def container_of(deployment):
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return container


def settings_of(deployment):
    """Settings refuses a name that it does not have."""
    variables = container_of(deployment)["env"]
    given = {each["name"]: each["value"] for each in variables if "value" in each}
    given.pop("HOME")
    return Settings(**{k.removeprefix("GRADSIGHT_").lower(): v for k, v in given.items()})


def test_with_no_values_it_is_one_confined_server_that_runs_its_own_jobs():
    objects = rendered()
    [server] = (each for (kind, _), each in objects.items() if kind == "Deployment")
    settings, container = settings_of(server), container_of(server)
    assert settings.embedded_worker
    assert settings.asks_for_a_key
    assert settings.port == container["ports"][0]["containerPort"]
    assert "GRADSIGHT_DATABASE_URL" not in {each["name"] for each in container["env"]}
    assert server["spec"]["strategy"] == {"type": "Recreate"}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert server["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"]


def test_the_server_leaves_jobs_to_workers_with_the_same_settings():
    objects = rendered(f"--values={CHART}/ci/workers-values.yaml", "--set=workers.gpu=true")
    server, worker = (objects["Deployment", f"a-gradsight{end}"] for end in ("", "-worker"))
    assert not settings_of(server).embedded_worker
    assert settings_of(server).max_image_bytes == settings_of(worker).max_image_bytes == 32_000_000
    assert settings_of(server).device == "auto"
    assert settings_of(worker).device == "cuda"
    assert container_of(worker)["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert settings_of(worker).worker_health_port == 8000
    assert objects["PersistentVolumeClaim", "a-gradsight-data"]["spec"]["accessModes"] == [
        "ReadWriteMany"
    ]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("workers.replicas=1", "Workers need Postgres"),
        ("server.replicas=2", "Several servers need Postgres"),
        ("worker.replicas=1", "'worker' not allowed"),
        ("settings.API_KEYS=me:secret", "API_KEYS"),
        ("settings.RETENTON_DAYS=3", "RETENTON_DAYS"),
        ("service.port=70000", "/service/port"),
    ],
)
def test_bad_values_are_refused(value, cause):
    done = template(f"--set={value}")
    assert done.returncode
    assert cause in done.stderr


def test_the_schema_lists_every_setting_that_the_chart_leaves_to_the_user():
    schema = yaml.safe_load((CHART / "values.schema.json").read_text())
    own = {"HOST", "PORT", "WORKER_HEALTH_PORT", "DATA_DIR", "CACHE_DIR", "LOCAL_WORKERS"}
    own |= {"MODELS", "ALLOWED_URLS", "API_KEYS", "NO_AUTH", "DATABASE_URL"}
    listed = schema["properties"]["settings"]["propertyNames"]["enum"]
    assert set(listed) == {name.upper() for name in Settings.model_fields} - own
