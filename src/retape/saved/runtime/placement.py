"""Deciding how a saved tensor is kept, once the forward code has let go of it.

Until then packing would free nothing, and waiting lets tags arrive late and the consumer be known.
The engine settles a tensor by itself if no rule or hook has a say, and hands the others over.
"""

from retape._core.layout import Layout
from retape.saved.info import SavedInfo
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, is_lossless, policy_name
from retape.saved.policies.bits import BITS
from retape.saved.rules import Match, Matcher
from retape.saved.runtime.engine import Handle, Saves, Store, Value
from retape.saved.runtime.notes import describe, notes_of, waiting
from retape.saved.runtime.packing import Packed, Packer, call_pack
from retape.saved.runtime.roots import Roots, list_extra

_LONGEST_RELEASE = 32


def explain(value: Value, reason: str) -> None:
    if value.record is not None:
        value.record.reason = reason


def set_policy(value: Value, policy: Policy) -> None:
    value.policy = policy
    if isinstance(policy, Keep):
        value.fix()


class Placement:
    def __init__(self, store: Store, matcher: Matcher, packer: Packer, roots: Roots) -> None:
        self._store, self._matcher, self._packer, self._roots = store, matcher, packer, roots

    def settle(self, value: Value, final: bool = False) -> None:
        """Apply the rules to `value`, and leave the rest to the budget.

        With `final`, the forward code still holds it. If it came from outside, it may always do so.
        """
        store, info = self._store, self.resolve(value)
        policy, inverted = value.policy, value.is_inverted()
        if value.storage is None or (final and value.outside and policy is None and not inverted):
            return
        saved = value.saved() is not None
        if not saved and not value.is_read():
            value.release()
        elif inverted or (
            value.recipe is not None
            and (isinstance(policy, Recompute) or not (saved or value.anchor))
        ):
            store.drop(value)
        else:
            if isinstance(policy, Recompute) and value.mask:
                policy = BITS
            if not saved:
                list_extra(store, value, "input of a recipe")
            if policy is not None and not isinstance(policy, Keep | Recompute | Undo):
                if value.packed is not None:
                    return store.drop(value)
                if self._packer.put_away(value, policy, info):
                    return
                explain(value, f"{policy_name(policy)} does not apply")
            value.charge()
            if not (saved or value.anchor or self._roots.release([value], _LONGEST_RELEASE)):
                self._roots.note_spare(value)

    def resolve(self, value: Value) -> SavedInfo | None:
        """Match the waiting saves of `value` with hooks and rules.

        Rules match saves, but memory is per storage. A lossless policy takes the whole storage, and
        the earliest such rule wins. Any other policy takes single saves, and only in its absence.
        """
        saves = value.saved()
        if saves is None or saves.unresolved is None:
            return None
        exact: list[tuple[Match, SavedInfo]] = []
        single: list[tuple[Handle, Policy, SavedInfo]] = []
        handles = waiting(saves)
        for handle in handles:
            info = self.describe(handle)
            if handle.notes.hooks is not None:
                self.run_hooks(handle, info)
            elif (match := self._matcher.first(info)) is not None:
                if is_lossless(match.policy):
                    exact.append((match, info))
                else:
                    single.append((handle, match.policy, info))
        found = None
        if exact:
            match, found = min(exact, key=lambda pair: pair[0].rank)
            if value.policy is None:
                covered = match.as_copy and self._cover_source(value, match.policy, found)
                set_policy(value, Recompute() if covered else match.policy)
        if single:
            self._pack_singly(value, saves, single)
        for handle in handles:
            handle.notes.resolved = True
        saves.unresolved = None
        return found

    def describe(self, handle: Handle) -> SavedInfo:
        info = describe(handle)
        self._matcher.tags_used.update(info.consumer_tags)
        return info

    def _cover_source(self, copy: Value, policy: Policy, info: SavedInfo) -> bool:
        """Apply `policy` to the tagged tensor behind `copy`, if `copy` can be remade from it."""
        source = copy
        while not source.anchor or source is copy:
            recipe = source.recipe
            if recipe is None or recipe.op is None or not source.names or not source.names.source:
                return False
            source = recipe.first_input()[0]
        if source.policy is None:
            set_policy(source, policy)
            if source.storage is not None and not source.pending and not source.parameter:
                self.settle(source)
        explain(copy, f"copy of {next(reversed(info.derived_from))!r}")
        return True

    def _pack_singly(
        self, value: Value, saves: Saves, matches: list[tuple[Handle, Policy, SavedInfo]]
    ) -> None:
        storage, everyone = value.live_storage(), len(matches) == saves.count
        done: dict[tuple[int, Layout], Packed | None] = {}
        for handle, policy, info in matches:
            assert handle.layout is not None
            # Losing precision gains nothing while the exact storage stays for another save.
            lossy = getattr(policy, "lossless", None) is False
            pointless = lossy and not everyone
            if lossy and handle.is_leaf:
                explain(value, "owned by the caller")  # a weight in all but name
                continue
            if storage is None or value.policy is not None or value.is_inverted() or pointless:
                explain(value, f"{policy_name(policy)} gave way to an exact save")
                continue
            layout = handle.layout.unexpanded()
            span = Layout(layout.dtype, (layout.nbytes,), (), *layout[3:])
            key = id(policy), span if layout.is_dense() else layout
            if key not in done:
                done[key] = self._packer.pack(policy, storage, layout, info)
                _note_packed(handle, done[key], "rule")
            if done[key] is None:
                explain(value, f"{policy_name(policy)} does not apply")
            else:
                _hand_over(handle, done[key])

    def resolve_held(self, handle: Handle) -> bool:
        """Offer a parameter or a special tensor to hooks, and a parameter to rules that ask.

        Return False if its data is gone.
        """
        tensor, notes = handle.tensor, notes_of(handle)
        if notes.resolved or tensor is None:
            return True
        if handle.layout is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
            notes.resolved = True  # FSDP has freed this weight, and will refill it for backward
            return False
        info = self.describe(handle)
        if notes.hooks is not None:
            self.run_hooks(handle, info)
        elif handle.layout is not None and (match := self._matcher.first(info)) is not None:
            storage, layout = tensor.untyped_storage(), handle.layout.unexpanded()
            packs = not isinstance(match.policy, Keep | Recompute | Undo)
            if packs and (packed := self._packer.pack(match.policy, storage, layout, info)):
                _hand_over(handle, packed)
        notes.resolved = True
        return True

    def run_hooks(self, handle: Handle, info: SavedInfo) -> None:
        """Give one save to the user's pack hook. What that returns is outside the budget."""
        hooks = handle.notes.hooks
        if handle.tensor is not None:
            tensor = handle.tensor.detach()
        else:
            assert handle.saves is not None and handle.layout is not None
            storage = handle.saves.value.live_storage()
            assert storage is not None
            tensor = handle.layout.on(storage)
        payload = call_pack(hooks, tensor, info)
        layout = handle.layout or Layout(info.dtype, info.shape, ())
        packed = Packed(hooks, payload, layout, self._store.reserve(0))
        _note_packed(handle, packed, "hooks")
        _hand_over(handle, packed)


def _note_packed(handle: Handle, packed: Packed | None, by: str) -> None:
    if packed is not None and (record := handle.record) is not None:
        lossy = getattr(packed.policy, "lossless", None) is False
        record.packed_by = policy_name(packed.policy), by, lossy
        record.packed_bytes += packed.charge.nbytes


def _hand_over(handle: Handle, packed: Packed | None) -> None:
    handle.hand_over(packed)
    handle.notes.resolved, handle.notes.parts = True, ()
