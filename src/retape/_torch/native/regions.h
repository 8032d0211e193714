// The engine's side of a region: one call of a custom Function or of a compiled block.
// saved/record/regions.py has the contract.
//
// Its kernels may write through a pointer, where no operator is seen. So each argument that it may
// have overwritten gets a new value afterwards, and is copied beforehand if recipes need it.
#pragma once

#include "recipe_builder.h"

namespace retape {

// Return the default generator of the first accelerator among the arguments, if there is one.
inline std::optional<at::Generator> accelerator_generator(const Region& region) {
  for (const auto& argument : region.arguments) {
    if (!argument.tensor.is_cpu()) return default_generator(argument.tensor.device());
  }
  return std::nullopt;
}

// `overwrites` are the places that a repeatable call declares. Any other call is taken to have
// overwritten each tensor whose address it asks for.
inline Ptr<Ambient> enter_region(Store& store, py::iterable arguments,
                                 std::optional<std::vector<int>> overwrites) {
  constexpr int64_t kLargestBackup = 1 << 20;  // such as running statistics
  Region region{.is_declared = bool(overwrites)};
  std::vector<c10::Device> devices;
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    const auto value = store.identify(tensor);
    const int place = region.arguments.size();
    const bool suspect = overwrites ? contains(*overwrites, place)
                                    : store.options.records && value->owner == Owner::kBlock;
    const bool is_small = overwrites && !value->recipe && value->nbytes <= kLargestBackup;
    c10::Storage backup;
    const bool is_first_view = !region.takes(storage_of(tensor));
    if (suspect && is_first_view && (is_small || is_needed_root(*value))) {
      Working working(store);
      backup = copy_limited(store, *value, tensor.storage());
    }
    region.arguments.push_back({tensor, value, suspect, std::move(backup)});
    devices.push_back(tensor.device());
  }
  for (const auto& argument : region.arguments) {
    if (overwrites || !argument.is_suspect) continue;
    Pager::of(argument.tensor.device()).watch_exposure(*storage_of(argument.tensor));
  }
  Exposure::on_this_thread.emplace();
  if (const auto generator = accelerator_generator(region))
    store.generators.before_draw(*generator);
  region.first_id = store.ledger->next_id;
  store.region = std::move(region);
  return overwrites ? std::make_shared<Ambient>(devices) : nullptr;
}

// Give an argument that was overwritten a new value. Return whether it was.
inline bool enter_write(Store& store, Region& region, const Region::Argument& argument,
                        bool is_unseen, const py::str& name) {
  const auto& [tensor, old, is_suspect, backup] = argument;
  const bool is_seen = store.identify(tensor) != old;
  if (!is_seen && !is_unseen) return false;
  auto has_own_copy = [&] { return old->storage && old->storage.impl != storage_of(tensor); };
  if (backup && !old->recipe && !has_own_copy()) replace_root(store, old, backup);
  if (!is_seen) {
    auto value = store.value_after_write(old, tensor.storage(), old->layout);
    value->label.producer = name;
    value->label.unrecorded = true;
    if (!region.is_declared)
      value->label.cause = py::str("{}, which is not declared repeatable").format(name);
  }
  if (!old->recipe && !has_own_copy() && !old->packed) {
    region.obstacle = "overwrites an argument that cannot be recomputed";
  }
  return true;
}

// Return why the call cannot run again, if it cannot, and the places of what it overwrote.
inline std::pair<const char*, std::vector<int>> leave_region(Store& store, py::str name,
                                                             bool compiled) {
  if (!store.region) return {};
  Region region = *std::exchange(store.region, std::nullopt);
  const auto exposed = std::exchange(Exposure::on_this_thread, {}).value_or(Exposure::Storages());
  if (const auto generator = accelerator_generator(region)) store.generators.after_draw(*generator);
  std::vector<int> changed;
  for (size_t place = 0; place < region.arguments.size(); ++place) {
    const auto& argument = region.arguments[place];
    if (!is_plain(argument.tensor)) continue;
    c10::StorageImpl* storage = storage_of(argument.tensor);
    bool is_unseen = argument.is_suspect;
    if (is_unseen && !region.is_declared) {
      const bool matters = argument.value->recipe || argument.value->is_mask() || argument.backup;
      const bool is_exposed = !Exposure::kCanWatch<> || contains(exposed, storage);
      is_unseen = matters && is_exposed;
      Pager::of(storage->device()).stop_watching_exposure(*storage);
    }
    if (enter_write(store, region, argument, is_unseen, name)) changed.push_back(place);
  }
  for (const auto& weak : region.foreign) {
    const auto storage = weak.lock();
    const auto value = storage ? store.find(storage.get()) : nullptr;
    if (storage && !compiled) {
      region.obstacle = "writes to memory from outside";
    } else if (value && value->owner == Owner::kCaller) {
      // Inductor allocates unseen. All that compiled code can reach besides is its arguments.
      value->owner = Owner::kBlock;
    }
  }
  return {region.obstacle, changed};
}

inline Ptr<Value> claim_result(Store& store, const at::Tensor& tensor, int64_t first_id,
                               py::str producer, py::str cause) {
  if (auto known = store.find(storage_of(tensor))) {
    if (known->id < first_id || known->owner != Owner::kBlock) return nullptr;
  } else {
    if (py::isinstance(wrap(tensor), python->parameter)) return nullptr;
    auto made = store.new_value(storage_of(tensor), Layout(tensor));
    made->label.producer = producer;
    made->label.unrecorded = true;
  }
  auto value = store.identify(tensor);
  value->label.cause = cause;
  // Bytes that no element covers are not defined.
  const bool dense = value->nbytes && int64_t(tensor.nbytes()) == value->nbytes;
  return dense || value->layout->covers(value->nbytes) ? value : nullptr;
}

// Return false if it drew random numbers, and rewinding their generator could disturb a thread.
inline bool record_region(Store& store, py::object action, Ptr<Ambient> ambient,
                          const std::vector<std::pair<Ptr<Value>, at::Tensor>>& unchanged,
                          const std::vector<std::pair<Ptr<Value>, int>>& results) {
  ambient->finish();
  if (!can_rewind(store, *ambient)) return false;
  for (const auto& [value, tensor] : unchanged) {
    if (!value->recipe) store.depend_on(value, tensor);
  }
  auto recipe = recipe_for(store.ledger, action, ambient);
  for (const auto& [value, position] : results) recipe->add_result(value, position);
  return true;
}

// Copy a save that a Function's backward may overwrite, if recipes still need it.
inline void protect_from_backward(Store& store, const Handle& handle) {
  if (!handle.saves || !handle.saves->is_spent(store.backward)) return;
  const Ptr<Value> value = handle.saves->value;
  auto outlives_node = [&](const Ptr<Value>& made) {
    const auto saves = made->saves.lock();
    return made->is_read() || (saves && (saves->position != handle.position || saves->count > 1));
  };
  auto is_needed = [&](auto& reader) {
    const auto results = reader->results();
    return std::any_of(results.begin(), results.end(), outlives_node);
  };
  if (!value->storage || !value->any_reader(is_needed)) return;
  Working working(store);
  value->storage = StorageRef(copy_limited(store, *value, value->storage.storage()));
}

}  // namespace retape
