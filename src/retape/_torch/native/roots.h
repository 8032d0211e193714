// Settling a value, and looking after the roots that only recipes need: keeping them safe from
// writes, and not keeping them needlessly.
#pragma once

#include <unordered_set>

#include "replay.h"

namespace retape {

using Values = std::vector<Ptr<Value>>;
constexpr size_t kUnbounded = std::numeric_limits<size_t>::max();

// Whether recipes read this very storage, and could not make its contents again.
inline bool is_needed_as_it_is(Value& value) {
  return !value.recipe && value.is_read();
}

// Return the roots that no save accounts for, and that could be given up.
inline Values spare_roots(Store& store) {
  auto& ids = store.spare_roots;
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  std::erase_if(ids, [&](int64_t id) { return !store.by_id(id); });
  Values found;
  for (int64_t id : ids) {
    auto root = store.by_id(id);
    if (root->is_charged() && !root->is_saved()) found.push_back(root);
  }
  return found;
}

inline void note_spare(Store& store, const Value& root) {
  store.spare_roots.push_back(root.id);
  if (store.spare_roots.size() > 2 * store.ledger->values.size()) spare_roots(store);
}

// Return the first values downstream that are saved or still in use, oldest first.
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
        (value->packed || value->is_saved() || value->is_linked() ? found : stack).push_back(value);
      }
    }
  }
  auto older = [](auto& a, auto& b) { return a->recipe->id < b->recipe->id; };
  std::stable_sort(found.begin(), found.end(), older);
  return found;
}

inline int64_t least_bytes(const Value& value) {
  return value.is_mask() ? value.nbytes / (8 * c10::elementSize(value.layout->dtype))
                         : value.nbytes;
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
      const Held storage = fetch(store, value);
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

// Give `root` a copy of its data, in place of a storage that is written.
inline void replace_root(Store& store, const Ptr<Value>& root, c10::Storage copy) {
  root->storage = Held(std::move(copy));
  if (root->is_parameter()) root->owner = Owner::kCaller;
  root->stop_checking_version();
  root->charge();
  store.list_unsaved(root, "overwritten input of a recipe", *root);
  note_spare(store, *root);
}

inline void preserve_root(Store& store, const Ptr<Value>& root) {
  Working working(store);
  if (root->packed) {
    root->release();  // its packed form is such a copy
    root->stop_checking_version();
  } else if (const Held storage = root->live_storage()) {
    replace_root(store, root, copy_limited(store, *root, storage.storage()));
  }
}

// See to it that the recipes which read `root` do not read what is about to be written.
inline void before_write(Store& store, const Ptr<Value>& root) {
  if (!is_needed_as_it_is(*root)) return;
  // What was computed without gradients is seldom wanted again, and not worth a copy.
  const bool wanted = root->any_reader([](auto& reader) { return !reader->no_grad_depth; });
  if (wanted || !release_roots(store, {root}) || root->is_read()) preserve_root(store, root);
}

// End the recipes that read `weights`, which an optimizer is about to change outside a block.
inline void before_update(Store& store, const std::vector<at::Tensor>& weights) {
  Values roots;
  for (const at::Tensor& weight : weights) {
    auto value = is_plain(weight) ? store.find(storage_of(weight)) : nullptr;
    if (value && value->is_read()) roots.push_back(value);
  }
  if (roots.empty() || release_roots(store, roots)) return;
  for (const auto& root : roots) {
    preserve_root(store, root);
    root->unlink();
  }
}

inline void Store::settle(const Ptr<Value>& value, bool final) {
  constexpr size_t kLongestRelease = 32;
  if (!value->storage.impl->resizable() && !value->is_inverted()) {
    if (value->recipe) value->label.cause = py::str("numpy()");  // which may write to it
    value->make_root();
    value->contents = Contents::kOrdinary;
    value->label.unrecorded = true;
  }
  const bool is_callers = final && value->owner == Owner::kCaller;
  auto saves = value->saves.lock();
  if (saves && saves->waiting.empty() && value->rule.treatment == Treatment::kNone &&
      !value->inverse.chain) {
    if (!is_callers) value->charge();
    return;
  }

  MainStreams::Guard main(streams);
  Working working(*this);
  const py::object info =
      saves && !saves->waiting.empty() ? listener.apply_rules(value) : py::none();
  saves = nullptr;
  const Treatment treatment = value->rule.treatment;
  const bool saved = value->is_saved(), tagged = value->rule.anchor == Anchor::kTagged;
  if (!value->storage) return;
  if (is_callers && treatment == Treatment::kNone && !value->is_inverted()) return;
  if (!saved && !value->is_read()) return value->release();
  const bool movable = !value->rule.fixed;
  const bool asked = treatment == Treatment::kRecompute && movable;
  if (value->is_inverted() || (value->recipe && (asked || !(saved || tagged)))) return drop(value);
  if (!saved) list_unsaved(value, "input of a recipe", *value);
  if ((treatment == Treatment::kPack && movable) || (asked && value->is_mask())) {
    if (value->packed) return drop(value);
    if (listener.pack_value(value, info)) return;
  }
  value->charge();
  if (!saved && !tagged && !release_roots(*this, {value}, kLongestRelease))
    note_spare(*this, *value);
}

}  // namespace retape
