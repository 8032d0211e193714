"""Applying rules and hooks to the saves of a value, once the forward code has let go of it.

Until then packing would free nothing, and waiting lets tags arrive late.
"""

from retape._core.layout import Layout
from retape.saved.info import SavedInfo
from retape.saved.memory.bits import BITS
from retape.saved.memory.notes import describe, notes_of, waiting
from retape.saved.memory.packing import Packer
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, is_lossy, policy_name
from retape.saved.policies.calling import call_pack
from retape.saved.rules import Matcher, split_matches
from retape.saved.store import Handle, Packed, Store, Treatment, Value

_TREATMENTS = {Keep: Treatment.KEEP, Recompute: Treatment.RECOMPUTE, Undo: Treatment.UNDO}


def treatment_of(policy: Policy) -> Treatment:
    found = (treatment for kind, treatment in _TREATMENTS.items() if isinstance(policy, kind))
    return next(found, Treatment.PACK)


class Placement:
    def __init__(self, store: Store, matcher: Matcher, packer: Packer) -> None:
        self._store, self._matcher, self._packer = store, matcher, packer

    def assign(self, value: Value, policy: Policy) -> None:
        self._store.assign(value, treatment_of(policy), policy)

    def pack(self, value: Value, info: SavedInfo | None) -> bool:
        """Apply the policy of `value`. A mask that cannot be recomputed is packed to bits."""
        policy = BITS if isinstance(value.policy, Recompute | None) else value.policy
        if self._packer.put_away(value, policy, info):
            return True
        self._store.explain(value, f"{policy_name(policy)} does not apply")
        return False

    def resolve(self, value: Value) -> SavedInfo | None:
        """Match the waiting saves of `value` with hooks and rules."""
        handles, described = waiting(self._store, value), []
        for handle in handles:
            info = self.describe(handle)
            if notes_of(handle).hooks is None:
                described.append((handle, info))
            else:
                self.run_hooks(handle, info)
        whole, single = split_matches(self._matcher, described)
        if whole is not None and value.policy is None:
            match, info = whole
            covered = match.as_copy and self._cover_source(value, match.policy, info)
            self.assign(value, Recompute() if covered else match.policy)
        if single:
            self._pack_singly(value, single)
        for handle in handles:
            notes_of(handle).resolved = True
        self._store.mark_resolved(value)
        return None if whole is None else whole[1]

    def describe(self, handle: Handle) -> SavedInfo:
        info = describe(handle)
        self._matcher.tags_used.update(info.consumer_tags)
        return info

    def _cover_source(self, copy: Value, policy: Policy, info: SavedInfo) -> bool:
        """Apply `policy` to the tagged tensor behind `copy`, if `copy` can be remade from it."""
        source = self._store.tagged_source(copy)
        if source is None:
            return False
        if source.policy is None:
            self.assign(source, policy)
            self._store.settle_again(source)
        self._store.explain(copy, f"copy of {next(reversed(info.derived_from))!r}")
        return True

    def _pack_singly(self, value: Value, matches: list[tuple[Handle, Policy, SavedInfo]]) -> None:
        store, storage = self._store, value.storage
        everyone = len(matches) == value.save_count
        done: dict[tuple[int, Layout], Packed | None] = {}
        for handle, policy, info in matches:
            assert handle.layout is not None
            if is_lossy(policy) and handle.is_leaf:
                store.explain(value, "owned by the caller")  # a weight in all but name
                continue
            # Losing precision gains nothing while the exact storage stays for another save.
            pointless = is_lossy(policy) and not everyone
            if storage is None or value.policy is not None or value.is_inverted or pointless:
                store.explain(value, f"{policy_name(policy)} gave way to an exact save")
                continue
            layout = handle.layout.unexpanded()
            span = Layout(layout.dtype, (layout.nbytes,), (), *layout[3:])
            key = id(policy), span if layout.is_dense() else layout
            is_first = key not in done
            if is_first:
                done[key] = self._packer.pack(policy, storage, layout, info)
            packed = done[key]
            if packed is None:
                store.explain(value, f"{policy_name(policy)} does not apply")
            else:
                self._hand_over(handle, packed, "rule", is_first)

    def resolve_held(self, handle: Handle) -> bool:
        """Offer a parameter or a special tensor to hooks, and a parameter to rules that ask.

        Return False if its data is gone.
        """
        tensor, notes, layout = handle.tensor, notes_of(handle), handle.layout
        if notes.resolved or tensor is None:
            return True
        if layout is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
            notes.resolved = True  # FSDP has freed this weight, and will refill it for backward
            return False
        info = self.describe(handle)
        if notes.hooks is not None:
            self.run_hooks(handle, info)
        elif layout is not None:
            match = self._matcher.first(info)
            if match is not None and treatment_of(match.policy) is Treatment.PACK:
                storage = tensor.untyped_storage()
                packed = self._packer.pack(match.policy, storage, layout.unexpanded(), info)
                if packed is not None:
                    self._hand_over(handle, packed, "rule")
        notes.resolved = True
        return True

    def run_hooks(self, handle: Handle, info: SavedInfo) -> None:
        """Give one save to the user's pack hook. What that returns is outside the budget."""
        hooks, tensor, layout = notes_of(handle).hooks, handle.tensor, handle.layout
        assert hooks is not None
        if tensor is None:
            storage = None if handle.value is None else handle.value.storage
            assert storage is not None and layout is not None
            tensor = layout.on(storage)
        payload = call_pack(hooks, tensor.detach(), info)
        layout = layout or Layout(info.dtype, info.shape, ())
        self._hand_over(handle, Packed(hooks, payload, layout, self._store.reserve(0)), "hooks")

    def _hand_over(self, handle: Handle, packed: Packed, by: str, is_first: bool = True) -> None:
        label = policy_name(packed.policy), by, is_lossy(packed.policy)
        self._store.hand_over(handle, packed, label, packed.charge.nbytes if is_first else 0)
        notes = notes_of(handle)
        notes.resolved, notes.parts = True, ()
