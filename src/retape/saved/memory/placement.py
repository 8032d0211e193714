"""Applying rules and hooks to the saves of a value, once the forward code has let go of it.

Until then packing would free nothing, and waiting lets tags arrive late.
"""

import weakref

from retape._core.layout import Layout
from retape._torch import modes
from retape.saved.errors import WarnOnce
from retape.saved.info import Hooks, SavedInfo, inherited_tags, tags_on
from retape.saved.memory.bits import BITS
from retape.saved.memory.packing import Packer
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, is_lossy, policy_name
from retape.saved.policies.calling import call_pack
from retape.saved.rules import Matcher
from retape.saved.store import Handle, Notes, Packed, Store, Treatment, Value

_TREATMENTS = {Keep: Treatment.KEEP, Recompute: Treatment.RECOMPUTE, Undo: Treatment.UNDO}


def treatment_of(policy: Policy) -> Treatment:
    found = (treatment for kind, treatment in _TREATMENTS.items() if isinstance(policy, kind))
    return next(found, Treatment.PACK)


def notes_of(handle: Handle) -> Notes:
    """A save has notes if any rule or hook could ask about it."""
    assert handle.notes is not None
    return handle.notes


class Placement:
    def __init__(self, store: Store, matcher: Matcher, packer: Packer, warn_once: WarnOnce) -> None:
        self._store, self.matcher, self._packer = store, matcher, packer
        self._warn_once = warn_once
        self._offers_parameters = any(rule.parameters for rule in matcher.rules)
        self.begin_block()

    def begin_block(self) -> None:
        self.hooks: Hooks | None = None
        """The user's hooks, which take the saves that are made now."""
        self._held: list[weakref.ref[Handle]] = []
        """The saves that `flush` has yet to offer to hooks, or to rules for parameters."""

    def wants_weights(self) -> bool:
        return self.hooks is not None or self._offers_parameters

    @modes.never_compile
    def saved(self, handle: Handle) -> Notes:
        if self.hooks is not None or (handle.is_parameter and self._offers_parameters):
            self._held.append(weakref.ref(handle))
        return Notes(self.hooks)

    def flush(self, everything: bool) -> None:
        """Resolve the saves that are waiting under the current hooks, or under any."""
        held, self._held = self._held, []
        for reference in held:
            handle = reference()
            if handle is None or notes_of(handle).resolved:
                continue
            if not everything and notes_of(handle).hooks is not self.hooks:
                self._held.append(reference)
            elif handle.value is None:
                self.resolve_held(handle)
            else:
                self._run_hooks(handle, self.describe(handle))

    def waiting(self, value: Value) -> list[Handle]:
        """Return the saves of `value` that no rule has been tried on."""
        return [save for save in self._store.waiting_saves(value) if not notes_of(save).resolved]

    def assign(self, value: Value, policy: Policy) -> None:
        self._store.assign(value, treatment_of(policy), policy)

    def pack(self, value: Value, info: SavedInfo | None) -> bool:
        """Apply the policy of `value`. A mask that cannot be recomputed is packed to bits."""
        policy = BITS if isinstance(value.policy, Recompute | None) else value.policy
        return self._packer.pack_storage(value, policy, info)

    def resolve(self, value: Value) -> SavedInfo | None:
        """Match the waiting saves of `value` with hooks and rules."""
        handles, described = self.waiting(value), []
        for handle in handles:
            info = self.describe(handle)
            if notes_of(handle).hooks is None:
                described.append((handle, info))
            else:
                self._run_hooks(handle, info)
        whole, single = self.matcher.split(described)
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
        layout, notes, tensor = handle.layout, notes_of(handle), handle.tensor
        if layout is not None:
            dtype, shape, nbytes = layout.dtype, layout.size, layout.nbytes
        else:
            assert tensor is not None
            dtype, nbytes = tensor.dtype, tensor.numel() * tensor.itemsize
            shape = () if tensor.is_nested else tensor.shape
        consumer_tags = tags_on(*notes.output) if notes.output else {}
        self.matcher.tags_used.update(consumer_tags)
        return SavedInfo(
            tags=tags_on(handle.names, layout),
            derived_from=inherited_tags(handle.names),
            module=handle.module,
            is_parameter=handle.is_parameter,
            is_mask=handle.is_mask,
            producer=handle.producer,
            consumer=notes.consumer,
            slot=notes.slot,
            node=notes.node,
            consumer_tags=consumer_tags,
            shape=tuple(shape),
            dtype=dtype,
            device=handle.device,
            nbytes=nbytes,
        )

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

    def resolve_held(self, handle: Handle) -> None:
        """Offer a parameter or a special tensor to hooks, and a parameter to rules that ask."""
        tensor, notes, layout = handle.tensor, notes_of(handle), handle.layout
        if notes.resolved or tensor is None:
            return
        if layout is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
            notes.resolved = True  # FSDP has freed this weight, and will refill it for backward
            self._warn_once(
                "A saved weight was not offered to pack hooks or to rules with parameters=True, "
                "because its storage had been freed, as FSDP2 does. It takes no memory meanwhile."
            )
            return
        info = self.describe(handle)
        if notes.hooks is not None:
            self._run_hooks(handle, info)
        elif layout is not None:
            match = self.matcher.first(info)
            if match is not None and treatment_of(match.policy) is Treatment.PACK:
                storage = tensor.untyped_storage()
                packed = self._packer.pack(match.policy, storage, layout.unexpanded(), info)
                if packed is not None:
                    self._hand_over(handle, packed, "rule")
        notes.resolved = True

    def _run_hooks(self, handle: Handle, info: SavedInfo) -> None:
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
