"""The chart against a real kube-apiserver, in a namespace that enforces the `restricted` Pod Security Standard."""

import asyncio
import functools
import json
import secrets
from contextlib import ExitStack

import pytest
import yaml

from segue.local.process import Process, free_port
from tests.deploy.chart import CHART, EXAMPLES, NAMESPACE, render
from tests.deploy.programs import Refused, call, find, make_certificate
from tests.harness import until

CUSTOM_KINDS = {"ScaledObject", "PodMonitor", "PrometheusRule", "HTTPRoute"}
RARE_SETTINGS = {
    "image": {"pullSecrets": ["pull"]},
    "ingress": {"enabled": True, "host": "*.example.com", "tlsSecret": "tls"},
    "networkPolicy": {"enabled": True, "natsClients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "router": {
        "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
        "maxUnavailable": "50%",
        "allowAnonymous": True,
    },
    "nats": {"builtin": {"replicas": 5, "storageClassName": "fast", "podAnnotations": {"a": "b"}}},
    "pools": {"123": {"env": {"HOME": "/models", "SEGUE_THREADS": 2}, "envFrom": [{"secretRef": {"name": "more"}}]}},
    "worker": {
        "podLabels": {"team": "a"},
        "topologySpreadConstraints": [{"maxSkew": 2, "topologyKey": "rack", "whenUnsatisfiable": "DoNotSchedule"}],
    },
}


def start_etcd(folder):
    port, peer = free_port(), f"http://127.0.0.1:{free_port()}"
    flags = [f"--{name}-urls=http://127.0.0.1:{port}" for name in ("listen-client", "advertise-client")]
    flags += [f"--{name}-urls={peer}" for name in ("listen-peer", "initial-advertise-peer")]
    line = [find("etcd"), f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}", *flags]
    return Process("etcd", line, port, folder / "etcd.log")


def start_api_server(folder, etcd, kubeconfig):
    (certificate, key), port, token = make_certificate(folder), free_port(), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
        "current-context": "test",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(config))
    flags = {
        "etcd-servers": f"http://127.0.0.1:{etcd.port}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": "segue",
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    line = [find("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
    return Process("kube-apiserver", line, port, folder / "kube-apiserver.log")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Calls kubectl or helm on a control plane with no nodes."""
    folder = tmp_path_factory.mktemp("cluster")
    cluster = functools.partial(call, kubeconfig=folder / "kubeconfig")

    def ready():
        assert server.exit_status is None, server.log.read_text()[-2000:]
        try:
            return cluster("kubectl", "get", "--raw", "/readyz")
        except Refused:
            return False

    with ExitStack() as stack:
        etcd = start_etcd(folder)
        stack.callback(etcd.kill)
        server = start_api_server(folder, etcd, folder / "kubeconfig")
        stack.callback(server.kill)
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(until(ready, 120))
        cluster("kubectl", "create", "namespace", NAMESPACE)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster("kubectl", "label", "namespace", NAMESPACE, *levels)
        cluster("kubectl", "create", "serviceaccount", "default")
        yield cluster


def dry_run(cluster, manifests):
    text = yaml.safe_dump_all(each for each in manifests if each["kind"] not in CUSTOM_KINDS)
    strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    cluster("kubectl", "create", *strictly, "--filename=-", stdin=text)


def test_the_server_accepts_every_example_and_refuses_a_weaker_pod(cluster):
    for values in (*EXAMPLES, RARE_SETTINGS):
        dry_run(cluster, render(values))
    with pytest.raises(Refused, match="would violate PodSecurity"):
        dry_run(cluster, render({"worker": {"securityContext": {"allowPrivilegeEscalation": True}}}))


def test_an_upgrade_keeps_the_passwords_and_leaves_nats_running(cluster):
    def nats():
        found = json.loads(cluster("kubectl", "get", "secret,statefulset", "live-segue-nats", "--output=json"))
        return found["items"][0]["data"], found["items"][1]["spec"]

    notes = cluster("helm", "install", "live", CHART)
    assert "port-forward svc/live-segue-router" in notes
    assert "WARNING" not in notes
    before = nats()
    cluster("helm", "upgrade", "live", CHART, "--set=image.tag=next")
    assert nats() == before
    login = [f"--from-literal={each}" for each in ("user=segue", "password=new", "route-password=new")]
    cluster("kubectl", "create", "secret", "generic", "next", *login)
    with pytest.raises(Refused, match="another `user`"):
        cluster("helm", "upgrade", "live", CHART, "--set=nats.auth.alsoAccept=next")
    with pytest.raises(Refused, match="needs no key"):
        cluster("helm", "upgrade", "live", CHART, "--set=ingress.enabled=true")
