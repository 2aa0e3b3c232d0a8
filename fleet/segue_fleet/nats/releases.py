"""Refuses to keep replicated streams on a release of nats-server that is known to harm them.

The faults are in replication. So a single server, and streams with one replica in a cluster, are sound on any release.
"""

from typing import Any

from segue_fleet.nats.jetstream import OLDEST_FOR_REPLICAS, Account, version_of
from segue_fleet.tasks import complain
from segue_schemas.errors import SetupError

OLDEST_SAFE = (2, 11)
"""It is also the first release whose JetStream API reports a level."""


def is_cluster_member(server_info: dict[str, Any], account: Account) -> bool:
    """Whether this server is one of several that hold the account's streams, and not a leaf node before them."""
    # A leaf node that is in no cluster gives its own name as its cluster's.
    clustered = server_info.get("cluster") not in (None, server_info.get("server_name"))
    return clustered and bool(server_info.get("jetstream")) and server_info.get("domain", "") == account.domain


def check_release(server_info: dict[str, Any], account: Account, *, allow_unsafe: bool) -> None:
    """Raises `SetupError` if the account's replicated streams are not safe."""
    if is_cluster_member(server_info, account):
        release = server_info["version"]
        if version_of(release) < OLDEST_FOR_REPLICAS:
            raise SetupError(
                f"nats-server {release} does not enforce conditional writes on replicated streams, so streams could "
                "be corrupted: upgrade to 2.15.1 or later. Even with --allow-unsafe-nats, a cluster needs 2.10.26 "
                "or later"
            )
        safe = version_of(release) >= OLDEST_SAFE
    else:  # A leaf node's own release says nothing of its hub's.
        release, safe = "2.10 or earlier", account.api.level > 0
    fault = (
        f"a cluster of nats-server {release} can lose acknowledged writes, and so streams, when its servers are "
        "killed in turn: upgrade to 2.15.1 or later"
    )
    if not safe and not allow_unsafe:
        raise SetupError(f"{fault}, or accept the risk with --allow-unsafe-nats")
    if not safe:
        complain(fault)
