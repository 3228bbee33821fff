"""Install the chart on a real Kubernetes API server, and run its pods' commands by hand.

`make check-chart` runs this. The API server, etcd and Postgres listen on 127.0.0.1. There is no
kubelet, so each container becomes a process with the command and the variables that the API server
holds. Only its address, its port and the places of its volumes are changed.
"""

import base64
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from support.jobs import assert_undisturbed, finished, photos, rows, submit  # noqa: E402
from support.postgres import running_postgres  # noqa: E402
from support.service import tiny_manifest, wait_for  # noqa: E402

CHART = ROOT / "deploy/chart"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run(*line):
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode or "Warning" in done.stderr:  # Pod Security only warns of a Deployment.
        raise RuntimeError(f"{line[0]} {line[1]}: {done.stderr}")
    return done.stdout


def start(stack, log, line, env=None):
    file = stack.enter_context(log.open("w"))
    process = stack.enter_context(subprocess.Popen(line, env=env, stdout=file, stderr=file))
    stack.callback(process.kill)
    process.log = log
    return process


def wait_until(process, is_ready):
    def ready():
        assert process.poll() is None, process.log.read_text()
        with suppress(RuntimeError, httpx2.TransportError):
            return is_ready()

    wait_for(ready, 600)


def start_api_server(stack, folder):
    """Start etcd and kube-apiserver, and point kubectl and helm at them."""
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd_flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    start(stack, folder / "etcd.log", ["etcd", *(f"--{k}={v}" for k, v in etcd_flags.items())])

    port, token, key = free_port(), secrets.token_hex(), folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    line = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    server = start(stack, folder / "apiserver.log", line)

    address = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "own", "cluster": address}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))
    for name in [name for name in os.environ if name.startswith("HELM_KUBE")]:
        del os.environ[name]  # They would lead helm to another cluster.
    os.environ |= {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
    wait_until(server, lambda: run("kubectl", "get", "--raw=/readyz"))
    levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    run("kubectl", "label", "namespace", "default", *levels)


def stored(kind, name):
    return json.loads(run("kubectl", "get", kind, name, "--output=json"))


def create(manifest, *flags):
    line = ["kubectl", "create", "--filename=-", *flags]
    subprocess.run(line, input=json.dumps(manifest), text=True, check=True, stdout=subprocess.PIPE)


def secret(name, key):
    return base64.b64decode(stored("secret", name)["data"][key]).decode()


def admitted_container(deployment):
    """Have the API server admit one of a Deployment's pods, and give its container."""
    template = stored("deployment", deployment)["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": template["spec"]}
    create(pod, "--dry-run=server")
    [container] = template["spec"]["containers"]
    return container


def variables_of(container):
    """Resolve a container's variables as a kubelet does: from Secrets, and from earlier ones."""
    found = {}
    for each in container["env"]:
        if "valueFrom" in each:
            found[each["name"]] = secret(**each["valueFrom"]["secretKeyRef"])
        else:
            found[each["name"]] = re.sub(r"\$\((\w+)\)", lambda m: found[m[1]], each["value"])
    return found


def start_pod(stack, deployment, release_folder):
    """Start a Deployment's command, and give a client of its port once its probes pass."""
    container, port = admitted_container(deployment), free_port()
    pod_folder = Path(tempfile.mkdtemp(dir=release_folder))
    variables = variables_of(container)
    for name in ("HOME", "GRADSIGHT_DATA_DIR", "GRADSIGHT_CACHE_DIR"):
        path = Path(variables[name])
        [mount] = (m for m in container["volumeMounts"] if path.is_relative_to(m["mountPath"]))
        volume = (release_folder if mount["name"] == "data" else pod_folder) / mount["name"]
        volume.mkdir(exist_ok=True)
        variables[name] = str(volume / path.relative_to(mount["mountPath"]))
    own_port = str(container["ports"][0]["containerPort"])
    variables |= {name: str(port) for name, value in variables.items() if value == own_port}
    variables |= {"GRADSIGHT_HOST": "127.0.0.1", "PATH": str(Path(sys.executable).parent)}
    process = start(stack, pod_folder / "log", container["command"] + container["args"], variables)
    client = stack.enter_context(httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600))
    paths = [
        container[f"{k}Probe"]["httpGet"]["path"] for k in ("startup", "readiness", "liveness")
    ]
    wait_until(process, lambda: all(client.get(path).is_success for path in paths))
    client.process = process
    return client


def run_a_job(release, folder, *, workers):
    (release_folder := folder / release).mkdir()
    name, images = f"{release}-gradsight", photos(40)
    with ExitStack() as stack:
        server = start_pod(stack, name, release_folder)
        assert server.get("/v1/models").status_code == 401
        key = secret(f"{name}-keys", "api-keys").partition(":")[2]
        server.headers["Authorization"] = f"Bearer {key}"
        url, pods = submit(server, images), []
        if workers:
            assert "gradsight_evaluation_images_pending 40.0" in server.get("/metrics").text
            pods = [start_pod(stack, f"{name}-worker", release_folder) for _ in range(workers)]
        finished(server, url)
        assert_undisturbed(rows(server, url), images)
        for pod in pods:
            pod.process.terminate()
            assert pod.process.wait(60) == 0


def declare_keda():
    """Declare KEDA's two kinds with open schemas, since KEDA itself is not here."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": schema}
    for kind in ("ScaledObject", "TriggerAuthentication"):
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": "keda.sh", "scope": "Namespaced", "names": names, "versions": [version]}
        about = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        create(about | {"metadata": {"name": f"{names['plural']}.keda.sh"}, "spec": spec})
    run("kubectl", "wait", "--for=condition=Established", "crd", "--all")


def main(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    start_api_server(stack, folder)
    model = f"--set=models={{{tiny_manifest(folder / 'model')}}}"

    run("helm", "install", "alone", CHART)
    key = secret("alone-gradsight-keys", "api-keys")
    run("helm", "upgrade", "alone", CHART, model)
    assert secret("alone-gradsight-keys", "api-keys") == key
    run_a_job("alone", folder, workers=0)
    run("helm", "uninstall", "alone")
    assert "deletionTimestamp" not in stored("pvc", "alone-gradsight-data")["metadata"]
    print("With no values: installed, kept its key in an upgrade, ran a job, and kept its volume.")

    database = stack.enter_context(running_postgres()).new_database()
    run("kubectl", "create", "secret", "generic", "postgres", f"--from-literal=url={database}")
    run("helm", "install", "shared", CHART, f"--values={CHART}/ci/workers-values.yaml", model)
    run_a_job("shared", folder, workers=2)
    print("With workers: installed, and finished a job on Postgres with each row once.")

    declare_keda()
    run("helm", "install", "scaled", CHART, f"--values={CHART}/ci/autoscaled-gpu-values.yaml")
    assert admitted_container("scaled-gradsight-worker")["resources"]["limits"]["nvidia.com/gpu"]
    keys = variables_of(admitted_container("scaled-gradsight"))["GRADSIGHT_API_KEYS"]
    assert keys.endswith(f",autoscaler:{secret('scaled-gradsight-keys', 'autoscaler-key')}")
    print("With GPUs and autoscaling: installed, and its pods were admitted.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the servers would be left.
    with ExitStack() as servers:
        main(servers)
