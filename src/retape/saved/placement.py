"""Deciding how a saved tensor is kept, once the forward code has let go of it.

Until then packing would free nothing, and waiting lets tags arrive late and the consumer be known.
"""

from retape._core.layout import Layout
from retape._torch.modes import sequence_number
from retape._torch.storage import tensors_using
from retape.saved import moves, planner, roots
from retape.saved.calls import Call
from retape.saved.handles import Handle, Saves
from retape.saved.info import SavedInfo
from retape.saved.ledger import Charge, Ledger
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, is_lossless, policy_name
from retape.saved.policies.bits import BITS
from retape.saved.rules import Rule, first_match
from retape.saved.values import Packed, Storage, Value

_YOUNG = 12
_OLD_PER_POLL = 4
_LONGEST_RELEASE = 32


def poll(ledger: Ledger, everything: bool = False) -> None:
    """Settle what only the tape still holds. The work per call is bounded, by sampling the old."""
    young, old = ledger.young, ledger.old
    ledger.young, ledger.pending_bytes = [], 0
    newest = sequence_number()
    for _ in range(len(old) if everything else min(len(old), _OLD_PER_POLL)):
        if old and _stays_pending(ledger, (reference := old.popleft())(), newest):
            old.append(reference)
    for reference in young:
        if (value := reference()) is not None and _stays_pending(ledger, value, newest):
            ledger.young.append(reference)
            ledger.pending_bytes += value.nbytes
    if len(ledger.young) > _YOUNG:
        old.extend(ledger.young[:-_YOUNG])
        del ledger.young[:-_YOUNG]
    if ledger.excess() > 0:
        with moves.working(ledger):
            _enforce(ledger)


def _stays_pending(ledger: Ledger, value: Value | None, newest: int) -> bool:
    if value is None or not value.pending or value.storage is None or value.parameter:
        return False
    saves = value.saved()
    if tensors_using(value.storage) > (len(saves.aliases) if saves else 0):
        return True
    if saves is not None and saves.unresolved and saves.position == newest and ledger.observer:
        return True  # its node is still being built
    if value.link is not None:
        value.link.cut()
    _distrust_if_exported(value, value.storage)
    if saves is not None and not saves.unresolved and value.policy is None and not value.lineage:
        value.pending, value.charge = False, Charge(ledger.held, value.nbytes)
        ledger.offer(value)
    else:
        with moves.working(ledger):
            settle(ledger, value)
    return False


def _distrust_if_exported(value: Value, storage: Storage) -> None:
    """`numpy()` marks a storage as not resizable. NumPy may have written to it since."""
    if not storage.resizable() and not value.is_inverted():
        value.recipe, value.mask, value.opaque = None, False, True


def settle_all(ledger: Ledger) -> None:
    """Stop waiting. Only tensors from outside that no rule claims are left to their owners."""
    poll(ledger, everything=True)
    for reference in [*ledger.old, *ledger.young]:
        value = reference()
        if value is not None and value.pending and value.storage is not None:
            _distrust_if_exported(value, value.storage)
            resolve(ledger, value)
            if not value.outside or value.policy is not None or value.is_inverted():
                settle(ledger, value)
    poll(ledger, everything=True)


def _enforce(ledger: Ledger) -> None:
    if planner.make_room(ledger):
        return
    tally = ledger.tally
    assert ledger.budget is not None
    if ledger.held.total > ledger.budget:
        moves.drop_masks(ledger)
    if not tally.floor and ledger.held.total > ledger.budget:
        spare = [root for root in ledger.spare if root.charge and root.saved() is None]
        if spare and roots.release(ledger, spare):
            tally.released += sum(root.nbytes for root in spare)
            planner.make_room(ledger)
            moves.drop_masks(ledger)
    if ledger.held.total > ledger.budget:
        tally.floor = max(tally.floor, ledger.held.total)


def settle(ledger: Ledger, value: Value) -> None:
    """Apply the rules to `value`, and leave the rest to the budget."""
    info = resolve(ledger, value)
    if value.storage is None:
        return
    value.pending = False
    saved, policy = value.saved() is not None, value.policy
    if not saved and not value.is_read():
        value.release()
    elif (
        value.is_inverted()
        or (value.recipe is not None and isinstance(policy, Recompute))
        or (not saved and value.recipe is not None and not value.anchor)
    ):
        moves.drop(value)
    else:
        if isinstance(policy, Recompute) and value.mask:
            policy = BITS
        if not saved:
            ledger.tally.note_extra(value, "input of a recipe")
        if policy is not None and not isinstance(policy, Keep | Recompute | Undo):
            if value.packed is not None:
                return moves.drop(value)
            if moves.store(ledger, value, policy, info):
                return None
            ledger.tally.explain(value, f"{policy_name(policy)} does not apply")
        ledger.charge(value)
        ledger.offer(value)
        if not saved and not value.anchor and not roots.release(ledger, [value], _LONGEST_RELEASE):
            ledger.spare.add(value)
    return None


def resolve(ledger: Ledger, value: Value) -> SavedInfo | None:
    """Match the waiting saves of `value` with hooks and rules.

    Rules match saves, but memory is per storage. A lossless policy takes the whole storage, and
    the earliest such rule wins. Any other policy takes single saves, and only in its absence.
    """
    saves = value.saved()
    if saves is None or not saves.unresolved:
        return None
    exact: list[tuple[int, Rule, SavedInfo, bool]] = []
    single: list[tuple[Handle, Policy, SavedInfo]] = []
    for handle in saves.waiting():
        info = handle.info()
        if handle.hooks is not None:
            run_hooks(ledger, handle, info)
        elif (match := first_match(ledger, info)) is not None:
            index, rule, derived = match
            if is_lossless(rule.policy):
                exact.append((index, rule, info, derived))
            else:
                single.append((handle, rule.policy, info))
    found = None
    if exact:
        _, rule, found, derived = min(exact, key=lambda match: match[0])
        if value.policy is None:
            covered = derived and _cover_source(ledger, value, rule.policy, found)
            value.policy = Recompute() if covered else rule.policy
    if single:
        _pack_singly(ledger, value, saves, single)
    for handle in saves.waiting():
        handle.resolved = True
    saves.unresolved = None
    return found


def _cover_source(ledger: Ledger, copy: Value, policy: Policy, info: SavedInfo) -> bool:
    """Apply `policy` to the tagged tensor behind `copy`, if `copy` can be remade from it."""
    source = copy
    while not source.anchor or source is copy:
        if not isinstance(source.recipe, Call) or not source.names or not source.names.source:
            return False
        source = source.recipe.views[0].value
    if source.policy is None:
        source.policy = policy
        if source.storage is not None and not source.pending and not source.parameter:
            settle(ledger, source)
    ledger.tally.explain(copy, f"copy of {next(reversed(info.derived_from))!r}")
    return True


def _pack_singly(
    ledger: Ledger, value: Value, saves: Saves, matches: list[tuple[Handle, Policy, SavedInfo]]
) -> None:
    storage = value.live_storage()
    everyone = len(matches) == len(saves.waiting()) and saves.count <= len(saves.unresolved or ())
    done: dict[tuple[int, Layout], Packed | None] = {}
    for handle, policy, info in matches:
        assert handle.layout is not None
        # Losing precision gains nothing while the exact storage stays for another save.
        pointless = getattr(policy, "lossless", None) is False and not everyone
        if storage is None or value.policy is not None or value.is_inverted() or pointless:
            ledger.tally.explain(value, f"{policy_name(policy)} gave way to an exact save")
            continue
        layout = handle.layout.unexpanded()
        span = Layout(layout.dtype, (layout.nbytes,), (), *layout[3:])
        key = id(policy), span if layout.is_dense() else layout
        if key not in done:
            done[key] = moves.pack(ledger, policy, storage, layout, info)
            ledger.tally.note_packed(handle, done[key])
        if done[key] is None:
            ledger.tally.explain(value, f"{policy_name(policy)} does not apply")
        else:
            _hand_over(handle, done[key])


def resolve_held(ledger: Ledger, handle: Handle) -> None:
    """Offer a parameter or a special tensor to hooks, and a parameter to rules that ask."""
    tensor = handle.tensor
    if handle.resolved or tensor is None:
        return
    if handle.layout is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
        handle.resolved = True  # FSDP has freed this weight, and will refill it for backward
        return
    info = handle.info()
    if handle.hooks is not None:
        run_hooks(ledger, handle, info)
    elif handle.layout is not None and (match := first_match(ledger, info)) is not None:
        policy = match[1].policy
        if not isinstance(policy, Keep | Recompute | Undo):
            layout = handle.layout.unexpanded()
            if packed := moves.pack(ledger, policy, tensor.untyped_storage(), layout, info):
                _hand_over(handle, packed)
    handle.resolved = True


def run_hooks(ledger: Ledger, handle: Handle, info: SavedInfo) -> None:
    """Give one save to the user's pack hook. What that returns is outside the budget."""
    assert handle.hooks is not None
    if handle.tensor is not None:
        tensor = handle.tensor.detach()
    else:
        assert handle.saves is not None and handle.layout is not None
        storage = handle.saves.value.live_storage()
        assert storage is not None
        tensor = handle.layout.on(storage)
    payload = moves.call_pack(handle.hooks, tensor, info)
    layout = handle.layout or Layout(info.dtype, info.shape, ())
    packed = Packed(handle.hooks, payload, layout, Charge(ledger.held, 0))
    ledger.tally.note_packed(handle, packed)
    _hand_over(handle, packed)


def _hand_over(handle: Handle, packed: Packed | None) -> None:
    if handle.saves is not None:
        handle.saves.count -= 1
    handle.packed, handle.resolved = packed, True
    handle.saves = handle.tensor = None
    handle.parts = ()
