"""How a full pool's slots are shared among tenants."""

import heapq
from collections.abc import Mapping

from segue_schemas.tenants import Tenants


def shares(tenants: Tenants, slots: int, running: Mapping[str, int], waiting: Mapping[str, int]) -> dict[str, int]:
    """How many of the slots each tenant should have. What one does not want goes to the others.

    It starts from what runs, and moves a slot only to a strictly earlier turn. So no slot is ever moved back.
    """
    share = {name: running.get(name, 0) for name in tenants}
    wanted = {name: share[name] + waiting.get(name, 0) for name in tenants}
    takers = [(tenants[name].rank(share[name] + 1), name) for name in tenants if wanted[name] > share[name]]
    givers = [(-tenants[name].rank(count), name) for name, count in share.items() if count]
    heapq.heapify(takers)
    heapq.heapify(givers)
    free = slots - sum(share.values())
    while takers and (free > 0 or (givers and takers[0][0] < -givers[0][0])):
        _, taker = heapq.heappop(takers)
        share[taker] += 1
        if wanted[taker] > share[taker]:
            heapq.heappush(takers, (tenants[taker].rank(share[taker] + 1), taker))
        if (free := free - 1) < 0:
            _, giver = heapq.heappop(givers)
            share[giver] -= 1
            if share[giver]:
                heapq.heappush(givers, (-tenants[giver].rank(share[giver]), giver))
    return share
