"""Meeting the budget: which tensor goes next, and how.

The choice is greedy and online: the least added work per byte freed. A recipe that some dropped
tensor needs anyway adds nothing. Joining segments is penalised as they approach the size of the
budget, because backward must then run parts of them more than once; this is what leaves
checkpoints standing at even distances.
"""

import heapq
import itertools
import math

from retape._torch.modes import sequence_number
from retape.saved import costs, moves, segments
from retape.saved.ledger import Ledger
from retape.saved.policies.base import Keep, Policy, policy_name
from retape.saved.policies.bits import BITS
from retape.saved.values import Value

_LONGEST_SURVEY = 48
_TOLERANCE = 1.05
_NEARNESS = 0.5
_LAST_SAVE = 8.0
_ages = itertools.count()


def make_room(ledger: Ledger) -> bool:
    """Evict until the budget is met. Return False if too little could be evicted."""
    if ledger.excess() <= 0:
        return True
    backward = -1 if ledger.node is None else ledger.node[0]
    if ledger.scored_for != backward:
        # Scores only rise within a pass, which is what lets the heap hold stale ones.
        ledger.scored_for = backward
        ledger.unscored += [reference for _, _, reference in ledger.candidates]
        ledger.candidates = []
    in_use: list[Value] = []
    try:
        while (needed := ledger.excess()) > 0:
            victims = _choose(ledger, needed, in_use)
            if not victims:
                return False
            for index, (planned, value) in enumerate(victims):
                score, policy = _best_exit(ledger, value) if index else planned
                # An earlier victim may have changed the picture.
                if score <= 1.5 * planned[0] and ledger.excess() > 0:
                    _evict(ledger, value, policy)
                ledger.offer(value)
        return True
    finally:
        for value in in_use:
            ledger.offer(value)


_Exit = tuple[float, Policy | None]
"""A score, and the policy to pack with, or None to drop the data."""


def _choose(ledger: Ledger, needed: float, in_use: list[Value]) -> list[tuple[_Exit, Value]]:
    """Take the cheapest values that free `needed` bytes out of the queue."""
    heap = ledger.candidates
    for reference in ledger.unscored:
        heapq.heappush(heap, (0.0, next(_ages), reference))
    ledger.unscored.clear()
    chosen: list[tuple[_Exit, Value]] = []
    freed = 0
    while heap and freed < needed:
        _, age, reference = heapq.heappop(heap)
        value = reference()
        if value is None:
            continue
        value.queued = False
        if value.charge is None or value.pins:
            continue
        if value.node is not None and value.node == ledger.node:
            in_use.append(value)
            continue
        way = _best_exit(ledger, value)
        if way[0] == math.inf:
            continue
        if heap and way[0] > heap[0][0] * _TOLERANCE:
            value.queued = True
            heapq.heappush(heap, (way[0], age, reference))
            continue
        chosen.append((way, value))
        freed += value.nbytes
    # One large victim can make the small ones before it unnecessary.
    victims = []
    for way, value in reversed(chosen):
        if freed - value.nbytes >= needed:
            freed -= value.nbytes
            ledger.offer(value)
        else:
            victims.append((way, value))
    return victims[::-1]


def _best_exit(ledger: Ledger, value: Value) -> _Exit:
    if isinstance(value.policy, Keep) or not value.nbytes:
        return math.inf, None
    model = costs.machine(value.device)
    best: _Exit = math.inf, None
    if value.packed is not None:
        best = model.transfer / 2 * value.nbytes, None
    elif value.is_inverted():
        best = 1e3 * (value.nbytes + model.launch), None  # the way back may be the whole chain
    elif value.recipe is not None:
        best = _replay_cost(ledger, value), None
    if value.packed is None:
        # Bits stay in memory, so where spilling is possible they may take only part of the budget.
        spills = ledger.spill is not None and ledger.spill._accepts(value.device)
        crowded = spills and ledger.tally.mask_bytes + value.nbytes // 8 > (ledger.budget or 0) // 4
        if value.mask and not crowded and (cost := 6 * value.nbytes + 12 * model.launch) < best[0]:
            best = cost, BITS
        elif spills:
            hidden = ledger.overlap >= model.transfer * value.nbytes
            rate = model.hidden_transfer if hidden else model.transfer
            if (cost := rate * value.nbytes + 10 * model.launch) < best[0]:
                best = cost, ledger.spill
    score = (best[0] + 8 * model.launch) / value.nbytes
    return score * _urgency(ledger, value), best[1]


def _urgency(ledger: Ledger, value: Value) -> float:
    """Weigh a score by how soon backward wants the value: evicting it frees memory until then."""
    saves = value.saved()
    if ledger.node is not None:
        distance = 1 if saves is None else abs(ledger.node[1] - saves.position)
        return float((distance + 8) ** -_NEARNESS)
    # The forward pass may end here, and then a large tensor that was just saved, typically by the
    # loss, would be rebuilt at once, on top of a full budget.
    recent = saves is not None and sequence_number() - saves.position <= 8
    large = 0.2 < value.nbytes / max(ledger.budget or 0, 1) < 0.92
    return _LAST_SAVE if recent and large else 1.0


def _replay_cost(ledger: Ledger, value: Value) -> float:
    found = segments.survey(value, _LONGEST_SURVEY)
    own = found.cost * (1 if len(found.recipes) < _LONGEST_SURVEY else 8)
    nbytes, cost = value.nbytes, 0.0
    for segment in found.neighbours:
        nbytes += segment.nbytes
        cost += segment.cost
    share = nbytes / (ledger.budget or 1)
    return own + cost * min(share * share, share)


def _evict(ledger: Ledger, value: Value, policy: Policy | None) -> None:
    if policy is None:
        moves.drop(value)
        return
    if not moves.store(ledger, value, policy):
        value.policy = Keep()  # or it would be chosen again and again
        ledger.tally.explain(value, f"{policy_name(policy)} does not apply")
    elif policy is BITS and value.packed is not None:
        ledger.tally.mask_bytes += value.packed.charge.nbytes
    elif policy is ledger.spill:
        spent = costs.machine(value.device).transfer * value.nbytes
        ledger.overlap = max(0.0, ledger.overlap - spent)
