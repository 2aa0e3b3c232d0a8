"""`.ci/cluster`: installs the chart on a real node, and operates it under load."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import click

from tests.cluster import images
from tests.cluster.fleet import NAMESPACE, Fleet
from tests.cluster.given import GivenCluster
from tests.cluster.node import Node
from tests.cluster.operations import OPERATIONS, install, upgrade
from tests.cluster.programs import CACHE, Failed, say

_LISTING = "\b\nOperations, in the order of a whole run:\n" + "\n".join(
    f"  {name:15}{each.__doc__}" for name, each in OPERATIONS.items()
)


@click.command(epilog=_LISTING, context_settings={"max_content_width": 120})
@click.argument("names", nargs=-1, type=click.Choice([*OPERATIONS, "up", "down"]), metavar="[OPERATION]...")
@click.option("--registry", help="With KUBECONFIG, push the images here.")
@click.option(
    "--load-with", help='With KUBECONFIG, a command that takes each image as a file: "kind load image-archive".'
)
@click.option("--values", type=click.Path(exists=True, path_type=Path), help="More values for the chart.")
def main(names, registry, load_with, values):
    """Run every operation, or those named, on the cluster of KUBECONFIG or else on a contained node.

    A node that is started for a run ends with it. To keep one between runs, begin with `up` and end with `down`.
    """
    CACHE.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    given, node = bool(os.environ.get("KUBECONFIG")), Node()
    if given and (not (registry or load_with) or {"up", "down"} & set(names)):
        raise click.UsageError("KUBECONFIG is set, so give --registry or --load-with, and neither `up` nor `down`")
    fleet = Fleet(GivenCluster(registry, load_with) if given else node, values)
    starts = not (given or node.is_up() or names == ("down",))
    try:
        if starts:
            node.start()
        operate(fleet, [name for name in names or OPERATIONS if name in OPERATIONS])
    except Failed as error:
        raise click.ClickException(str(error)) from None
    finally:
        if "down" in names or (starts and "up" not in names):
            node.stop()
    if not names:
        images.buildah("rmi", "--prune")  # Each change to the checkout leaves an earlier build behind.
    if given and not names:
        fleet.kubectl("delete", "namespace", NAMESPACE)


def operate(fleet, names):
    if "real-model" in names:
        images.router()  # It comes first, as both may need the same base.
        fleet.worker_image  # noqa: B018
    for name in names:
        if "real-model" in names and fleet.worker_image.done():
            fleet.worker_image.result()  # A failed build ends the run now, and not near its end.
        try:
            if OPERATIONS[name] not in (install, upgrade) and not fleet.is_installed():
                install(fleet)
            say(name)
            OPERATIONS[name](fleet)
        except Failed:
            describe(fleet)
            raise
    if names:
        say(f"{len(names)} passed, 0 failed")


def describe(fleet):
    """Prints what would otherwise go with the node."""
    with suppress(Failed):
        print(fleet.kubectl("get", "pods"))
        print(fleet.kubectl("get", "events", "--field-selector=type=Warning", "--sort-by=lastTimestamp")[-3000:])
        print(fleet.kubectl("logs", "--selector=app.kubernetes.io/instance=segue", "--prefix", "--tail=15"))


main(prog_name=".ci/cluster")
