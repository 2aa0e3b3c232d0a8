"""A real Kubernetes node on this machine, kept apart from it. The scripts in `contained/` say how."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.cluster import images
from tests.cluster.programs import CACHE, Failed, conda_forge, debian, run, say, until

LIFETIME_S = 3600
STATE = CACHE / "state"
_ADDRESS = "10.200.0.1"
_SCRIPTS = Path(__file__).with_name("contained")
_KUBERNETES = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
_FROM_CONDA_FORGE = (*_KUBERNETES, "etcd=3.4", "kubernetes-helm=4.2", "cni-plugins", "coredns", "traefik=3.7")
_FROM_DEBIAN = ("containerd", "runc", "iptables", "nftables", "iproute2", "conntrack", "procps", "mount", "openssl")


class Node:
    prefix = (_SCRIPTS / "enter", CACHE)
    """What goes before `kubectl` and `helm`."""
    is_offline = True
    """Its pods reach neither a registry nor Hugging Face."""

    def is_up(self):
        return self._init() is not None

    def start(self):
        conda_forge(_FROM_CONDA_FORGE)
        debian("node", "trixie", _FROM_DEBIAN)
        say(f"starting a node, which ends by itself after {LIFETIME_S // 60} minutes")
        run("flock", CACHE / "node.lock", "rm", "-rf", "--one-file-system", STATE)  # The last node may still be ending.
        with (log := CACHE / "node.log").open("w") as output:
            line = [_SCRIPTS / "start", CACHE, str(LIFETIME_S)]
            process = subprocess.Popen(
                line, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

        def ready():
            if process.poll() is not None:
                raise Failed(f"the node did not start:\n{log.read_text()}")
            return (STATE / "lib/kubernetes/ready").exists()

        until(ready, "the node")
        self.offer(images.pause(), "localhost/pause:latest")

    def stop(self):
        if init := self._init():
            os.kill(init, signal.SIGKILL)
            until(lambda: not STATE.exists(), "the node to end", 900)

    def offer(self, image, reference=None):
        """Makes an image available to pods, and returns their name for it."""
        reference = reference or f"localhost/{image.tag}"
        containerd = (*self.prefix, "ctr", "--namespace=k8s.io", "images")
        if reference not in run(*containerd, "list", "--quiet").split():
            with image.archive(reference).open("rb") as archive:
                run(*containerd, "import", "-", stdin=archive)
        return reference

    def share(self, folder):
        """Copies a folder to the node, and returns its path there."""
        target = STATE / "lib/shared" / (name := secrets.token_hex(4))
        target.parent.mkdir(exist_ok=True)
        run("cp", "--recursive", "--dereference", folder, target)
        run("chmod", "--recursive", "a+rX", target)
        return f"/var/lib/shared/{name}"

    def provide_volume(self, claim, namespace, folder=None):
        """Does a provisioner's work for one claim. The volume is empty, or holds a copy of `folder`."""
        name = f"{claim}-{secrets.token_hex(4)}"
        path = self.share(folder) if folder else f"/var/lib/volumes/{name}"
        run(*self.prefix, "mkdir", "--parents", path)
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"name": claim, "namespace": namespace},
            "local": {"path": path},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
        run(*self.prefix, "kubectl", "create", "--filename=-", stdin=json.dumps(volume))

    @contextmanager
    def ingress_controller(self):
        """Runs Traefik, which reads the annotations of ingress-nginx, for the class `nginx`. Yields its URL."""
        kind = {"apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": {"name": "nginx"}}
        kind["spec"] = {"controller": "k8s.io/ingress-nginx"}
        run(*self.prefix, "kubectl", "apply", "--filename=-", stdin=json.dumps(kind))
        traefik = "traefik --entrypoints.web.address=:80 --providers.kubernetesingressnginx"
        script = f"{traefik} --global.checknewversion=false >/var/log/traefik.log 2>&1 & read -r _; kill $!"
        with subprocess.Popen([*self.prefix, "sh", "-c", script], stdin=subprocess.PIPE):
            yield f"http://{_ADDRESS}"

    def _init(self):
        """Returns the id that the node's process 1 has on this machine."""
        with suppress(OSError, ValueError):
            unshare = int((STATE / "unshare.pid").read_text())
            if b"/contained/init" in Path(f"/proc/{unshare}/cmdline").read_bytes():
                return int(Path(f"/proc/{unshare}/task/{unshare}/children").read_text())
        return None
