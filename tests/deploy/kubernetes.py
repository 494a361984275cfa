"""A real API server and etcd on loopback, with no operator and no nodes."""

import contextlib
import gzip
import json
import os
import secrets
import shutil
import ssl
import subprocess
import urllib.request

import pytest
import trustme
import yaml

from tests.deploy.processes import ROOT, running
from tests.support.ports import free_ports
from tests.support.server import wait_until

CHART = ROOT / "deploy/helm/twinpool"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# It takes any fields, so only the tests check a PodMonitor.
POD_MONITOR_CRD = """
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
GROUPS = {
    "rayjobs": "apis/ray.io/v1",
    "podmonitors": "apis/monitoring.coreos.com/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "ingresses": "apis/networking.k8s.io/v1",
}


def program(name):
    path = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"no {name}: .ci/kubernetes installs it")


class Kubernetes:
    def __init__(self, folder, url, token, authority):
        self._folder, self._url, self._token = folder, url, token
        tls = ssl.create_default_context(cafile=authority)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self._environment = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        cluster = {"server": url, "certificate-authority": str(authority)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))

    def call(self, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else None
        try:
            with self._opener.open(urllib.request.Request(self._url + path, data, headers)) as got:
                return got.read()
        except urllib.error.HTTPError as refusal:
            raise OSError(refusal.read().decode()) from None

    def answers(self, path):
        with contextlib.suppress(OSError):
            return self.call(path)

    def all(self, namespace, kind):
        path = f"/{GROUPS.get(kind, 'api/v1')}/namespaces/{namespace}/{kind}"
        return json.loads(self.call(path))["items"]

    def one(self, namespace, kind):
        (found,) = [
            item
            for item in self.all(namespace, kind)
            if item["metadata"].get("labels", {}).get("app.kubernetes.io/name") == "twinpool"
        ]
        return found

    def admit_pod(self, namespace, template):
        """The API server checks much of a pod that a CRD's schema does not."""
        pod = {"metadata": template["metadata"] | {"name": "trial"}, "spec": template["spec"]}
        self.call(f"/api/v1/namespaces/{namespace}/pods?dryRun=All&fieldValidation=Strict", pod)

    def helm(self, *arguments):
        command = [program("helm"), *map(str, arguments)]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)


@contextlib.contextmanager
def kubernetes(folder):
    _, etcd, apiserver = map(program, ("helm", "etcd", "kube-apiserver"))
    client, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    token, authority = secrets.token_hex(16), trustme.CA()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
    etcd_command = f"""--data-dir etcd --initial-cluster default=http://{peer}
        --listen-client-urls http://{client} --advertise-client-urls http://{client}
        --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer}"""
    api_command = f"""--etcd-servers=http://{client} --secure-port={api.partition(":")[2]}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --tls-cert-file=tls --tls-private-key-file=tls --token-auth-file=tokens.csv
        --service-account-key-file=tls --service-account-signing-key-file=tls
        --service-account-issuer=https://localhost --service-cluster-ip-range=10.96.0.0/24
        --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount"""
    with (
        running([etcd, *etcd_command.split()], folder / "etcd.log", cwd=folder, env={}),
        running([apiserver, *api_command.split()], folder / "api.log", cwd=folder, env={}),
    ):
        cluster = Kubernetes(folder, f"https://{api}", token, folder / "ca.pem")
        wait_until(lambda: cluster.answers("/readyz"), 100, (folder / "api.log").read_text)
        rayjobs = gzip.decompress((ROOT / "tests/deploy/data/ray.io_rayjobs.yaml.gz").read_bytes())
        for crd in (POD_MONITOR_CRD, rayjobs):
            cluster.call(CRDS, yaml.load(crd, yaml.CSafeLoader))
        # A kind is served before Helm can discover it.
        trial = "install", "trial", CHART, "--dry-run=server", "--set=podMonitor.enabled=true"
        wait_until(lambda: "no matches for kind" not in cluster.helm(*trial).stderr)
        yield cluster
