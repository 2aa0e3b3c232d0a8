"""Waits for claims and journals to expire."""

from tests.harness import until


async def subjects(publisher, store, pattern=">"):
    return (await publisher.nc.jetstream().stream_info(f"segue_{store}", pattern)).state.subjects or {}


async def outlast_retention(publisher):
    """Waits until a claim that is written now, and that nothing needs, has expired."""
    await publisher.nc.jetstream().publish(subject := "segue.internal.claim.hourglass", b"")

    async def expired():
        return not await subjects(publisher, "claims", subject)

    await until(expired)


async def holds_only(publisher, store, count):
    async def reached():
        return len(await subjects(publisher, store)) == count

    await until(reached)
