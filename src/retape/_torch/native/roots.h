// Settling a value, and looking after the roots that only recipes need: keeping them safe from
// writes, and not keeping them needlessly.
//
// A root that a recipe reads must keep its contents. So before a write either it is copied, or the
// values made from it become roots in its place.
#pragma once

#include <unordered_set>

#include "replay.h"

namespace retape {

constexpr size_t kUnbounded = std::numeric_limits<size_t>::max();

// Whether recipes read this very storage, and could not make its contents again.
inline bool is_needed_root(Value& value) {
  return !value.recipe && value.is_read();
}

// Return the first values downstream that are saved or still in use, oldest first. Return nothing
// if the search meets an inverse, or more than `most_recipes` recipes.
inline std::optional<Values> frontier_of(const Values& roots, size_t most_recipes) {
  Values found, stack = roots;
  std::unordered_set<Recipe*> seen;
  while (!stack.empty()) {
    const Ptr<Value> source = std::move(stack.back());
    stack.pop_back();
    for (const auto& recipe : source->live_readers()) {
      if (recipe->inverse || seen.size() > most_recipes) return std::nullopt;
      if (!seen.insert(recipe.get()).second) continue;
      for (const auto& value : recipe->results()) {
        const bool is_needed = value->packed || value->is_saved() || value->is_linked();
        (is_needed ? found : stack).push_back(value);
      }
    }
  }
  auto older = [](auto& a, auto& b) { return a->recipe->id < b->recipe->id; };
  std::stable_sort(found.begin(), found.end(), older);
  return found;
}

// Return the bytes that it takes to keep `value`, at one bit for each element of a mask.
inline int64_t least_bytes(const Value& value) {
  if (!value.is_mask()) return value.nbytes;
  return value.nbytes / (8 * c10::elementSize(value.layout->dtype));
}

// Hold what is made from `roots` in their place, if that takes no more memory.
//
// Without this, a large opaque tensor would stay alive in order to recompute a small one. With a
// bound on the search this is a matter of choice, and the price includes tensors that the forward
// code has not saved yet, as they could no longer be evicted.
inline bool release_roots(Store& store, const Values& roots, size_t most_recipes = kUnbounded) {
  const auto frontier = frontier_of(roots, most_recipes);
  if (!frontier) return false;
  int64_t gain = 0;
  for (const auto& root : roots) gain += least_bytes(*root);
  for (const auto& value : *frontier) {
    if (most_recipes != kUnbounded || value->is_saved()) gain -= least_bytes(*value);
    // A replay now might find its weights gone.
    if (store.sharded && !value->live_storage() && !value->packed) return false;
  }
  if (gain < 0) return false;
  Working working(store);
  const auto& first = roots[0]->label;
  for (const auto& value : *frontier) {
    if (!value->packed && !value->storage) {
      const StorageRef storage = fetch(store, value);
      if (!value->storage) store.hold(value, storage.storage());
    }
    value->make_root();
    value->label.unrecorded = true;
    if (!value->label.cause) value->label.cause = first.cause ? first.cause : first.producer;
  }
  for (const auto& root : roots) {
    if (root->is_saved() || root->is_read()) continue;
    root->release();
    root->set_packed({});
  }
  return true;
}

// Give up the roots that no save accounts for, as a last resort. Return their bytes.
inline int64_t release_spare_roots(Store& store) {
  Values in_memory, packed;
  for (int64_t id : store.ledger->spare_roots) {
    auto root = store.by_id(id);
    if (root->is_saved()) continue;
    if (root->is_charged()) {
      in_memory.push_back(root);
    } else if (root->packed && root->is_mask()) {
      packed.push_back(root);
    }
  }
  int64_t nbytes = 0;
  auto release = [&](const Values& group) {
    if (group.empty() || !release_roots(store, group)) return;
    for (const auto& root : group) nbytes += root->nbytes;
  };
  release(in_memory);
  // A mask frees too little to pay for any result, and must not keep the others from going.
  for (const auto& mask : packed) {
    if (store.excess() > 0) release({mask});
  }
  return nbytes;
}

// Give `root` a copy of its data, in place of a storage that is written.
inline void replace_root(Store& store, const Ptr<Value>& root, c10::Storage copy) {
  root->storage = StorageRef(std::move(copy));
  if (root->is_parameter()) root->owner = Owner::kCaller;
  root->stop_checking_version();
  root->charge();
  store.list_unsaved(root, "overwritten input of a recipe", *root);
  store.ledger->spare_roots.insert(root->id);
}

inline void preserve_root(Store& store, const Ptr<Value>& root) {
  Working working(store);
  if (root->packed) {
    root->release();  // its packed form is such a copy
    root->stop_checking_version();
  } else if (const StorageRef storage = root->live_storage()) {
    replace_root(store, root, copy_limited(store, *root, storage.storage()));
  }
}

// See to it that the recipes which read `root` do not read what is about to be written.
inline void before_write(Store& store, const Ptr<Value>& root) {
  if (!is_needed_root(*root)) return;
  // What was computed without gradients is seldom wanted again, and not worth a copy.
  const bool wanted = root->any_reader([](auto& reader) { return !reader->no_grad_depth; });
  const bool is_released = !wanted && release_roots(store, {root}) && !root->is_read();
  if (!is_released) preserve_root(store, root);
}

// End the recipes that read `weights`, which an optimizer is about to change outside a block.
inline void before_update(Store& store, py::iterable weights) {
  Values roots;
  for (const at::Tensor& weight : tensors_in(weights)) {
    auto value = is_plain(weight) ? store.find(storage_of(weight)) : nullptr;
    if (value && value->is_read()) roots.push_back(value);
  }
  if (roots.empty() || release_roots(store, roots)) return;
  for (const auto& root : roots) {
    preserve_root(store, root);
    root->unlink();
  }
}

inline void Store::settle(const Ptr<Value>& value, bool is_last_chance) {
  constexpr size_t kLongestRelease = 32;
  if (!value->storage.impl->resizable() && !value->is_inverted()) {
    if (value->recipe) value->label.cause = py::str("numpy()");  // which may write to it
    value->make_root();
    value->contents = Contents::kOrdinary;
    value->label.unrecorded = true;
  }
  const bool is_callers = is_last_chance && value->owner == Owner::kCaller;
  auto saves = value->saves.lock();
  const bool awaits_rules = saves && !saves->waiting.empty();
  const bool has_rule = value->rule.treatment != Treatment::kNone || value->inverse.chain;
  if (saves && !awaits_rules && !has_rule) {
    if (!is_callers) value->charge();
    return;
  }

  MainStreams::Guard main(streams);
  Working working(*this);
  const py::object info = awaits_rules ? listener.call("apply_rules", value) : py::none();
  saves = nullptr;  // hooks may have taken over every save
  if (!value->storage) return;
  const Treatment treatment = value->rule.treatment;
  if (is_callers && treatment == Treatment::kNone && !value->is_inverted()) return;
  const bool saved = value->is_saved();
  if (!saved && !value->is_read()) return value->release();

  const bool only_for_recipes = !saved && value->rule.anchor != Anchor::kTagged;
  const bool recomputes = treatment == Treatment::kRecompute && !value->rule.fixed;
  const bool packs = treatment == Treatment::kPack && !value->rule.fixed;
  if (value->is_inverted()) return drop(value);
  if (value->recipe && (recomputes || only_for_recipes)) return drop(value);
  if (!saved) list_unsaved(value, "input of a recipe", *value);
  if (packs || (recomputes && value->is_mask())) {
    if (value->packed) return drop(value);
    if (listener.call<bool>("pack_value", value, info)) return;
  }
  value->charge();
  if (only_for_recipes && !release_roots(*this, {value}, kLongestRelease)) {
    ledger->spare_roots.insert(value->id);
  }
}

}  // namespace retape
