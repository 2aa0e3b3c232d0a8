"""A cluster that exists already, and that KUBECONFIG names."""

import shlex

from tests.cluster.images import buildah
from tests.cluster.programs import run


class GivenCluster:
    """It has the same methods as `Node`."""

    prefix = ()
    is_offline = False

    def __init__(self, registry, loader):
        """Images are pushed to the `registry`, or else their archives are given to the command `loader`."""
        self._registry, self._loader = registry, loader
        self._offered = set()

    def offer(self, image):
        reference = f"{self._registry or 'localhost'}/{image.tag}"
        if reference not in self._offered:
            if self._registry:
                buildah("push", image.id, f"docker://{reference}")
            else:
                run(*shlex.split(self._loader), image.archive(reference))
            self._offered.add(reference)
        return reference

    def share(self, folder):
        return folder

    def provide_volume(self, claim, namespace):
        """The cluster's default storage class does this."""
