// What the planner and the report are told, as the rows of saved/trace. None is read back.
#pragma once

#include "pager.h"
#include "store.h"

namespace retape {

inline bool is_far(const Value& value) {
  return value.storage && far_bytes(*value.storage.impl);
}

inline const py::object& device_name(c10::Device device) {
  static auto& names = *new std::unordered_map<c10::Device, py::object>;
  py::object& name = names[device];
  if (!name) name = py::str(device.str());
  return name;
}

// A row of numbers is in no cycle. Left to the collector, it would slow every later collection.
inline py::object untracked(py::object row) {
  PyObject_GC_UnTrack(row.ptr());
  return row;
}

// Return the recipes and values that have changed since the last call, and the ids that are gone.
inline py::tuple take_changes(Store& store) {
  auto changed = std::exchange(store.ledger->changed, {});
  for (Value* value : changed) value->changed_at = -1;
  std::sort(changed.begin(), changed.end(), [](auto* a, auto* b) { return a->id < b->id; });
  // Making Python objects may run the collector, and that may free values.
  std::vector<Ptr<Value>> values;
  for (Value* value : changed) values.push_back(value->shared_from_this());
  py::dict ops, buffers;
  for (const auto& value : values) {
    Recipe* recipe = value->recipe.get();
    if (!recipe && !value->is_charged() && !value->reported) continue;
    if (recipe && !std::exchange(recipe->reported, true)) {
      c10::SmallVector<int64_t, 4> inputs;
      for (const auto& parent : recipe->parents) inputs.push_back(parent->id);
      ops[py::int_(recipe->id)] = untracked(
          named_tuple(python->op, recipe->name, as_tuple(inputs), recipe->flops, recipe->bytes_read,
                      recipe->bytes_written, device_name(value->device),
                      c10::elementSize(value->layout->dtype), recipe->depth, recipe->inverse));
    }
    auto saves = value->saves.lock();
    value->reported = true;
    buffers[py::int_(value->id)] = untracked(
        named_tuple(python->buffer, value->nbytes, recipe ? recipe->id : -1,
                    device_name(value->device), saves ? saves->position : -1, bool(value->storage),
                    value->is_evictable(), bool(value->packed), recipe && recipe->due,
                    value->is_mask(), value->readers.size(), value->restored));
  }
  return py::make_tuple(ops, buffers, as_tuple(std::exchange(store.ledger->gone, {})));
}

inline py::tuple tagged_views(const Record& record) {
  py::list views;
  for (const auto& [names, layout] : record.views) {
    if (names->has_tags()) views.append(py::make_tuple(names, layout->to_python()));
  }
  return py::tuple(views);
}

// What became of one storage. Most steps never ask for a report, so its row is made on info.
class Entry {
 public:
  explicit Entry(Ptr<Record> record)
      : record_(std::move(record)),
        fate_(record_->unread ? "unread" : "released"),
        held_(record_->packed_bytes) {
    auto value = record_->value.lock();
    if (!value) return;
    held_ += value->is_charged() && !is_far(*value) ? value->nbytes : 0;
    policy_ = value->rule.policy;
    cause_ = value->label.cause;
    drifts_ = value->inverse.drifts;
    if (value->packed) {
      held_ += value->packed.attr("charge").attr("nbytes").cast<int64_t>();
      codec_ = value->packed.attr("policy");
    }
    if (value->is_inverted()) inverse_ = value->recipe->name;
    if (held_ || !record_->saved_bytes || value->is_saved()) fate_ = fate_of(*value);
  }

  py::object to_python() const {
    return named_tuple(python->entry, record_->module, record_->producer, record_->saved_bytes,
                       held_, py::str(fate_), policy_, codec_, inverse_, cause_, record_->reason,
                       record_->packed_by, drifts_, tagged_views(*record_));
  }

 private:
  static const char* fate_of(const Value& value) {
    if (value.packed) return "packed";
    if (value.is_charged() && is_far(value)) return "far";
    if (!value.storage && value.recipe) return "dropped";
    if (value.is_pending()) return "lent";
    if (value.inverse.chain) return "chained";
    const bool suspect = value.label.unrecorded || value.rule.policy;
    return !value.recipe && suspect ? "opaque" : "kept";
  }

  Ptr<Record> record_;
  const char* fate_;
  int64_t held_;
  bool drifts_ = false;
  py::object policy_, codec_, inverse_, cause_;
};

// A type of its own, or pybind11 would convert it to a list at once.
struct Entries : std::vector<Entry> {};

// Describe the storages of this forward pass. With `close`, for the last time.
inline Ptr<Entries> entries_of(Store& store, bool close) {
  auto found = std::make_shared<Entries>();
  found->reserve(store.open_records.size());
  for (const auto& record : store.open_records) {
    found->emplace_back(record);
    record->closed |= close;
  }
  if (close) store.open_records.clear();
  return found;
}

}  // namespace retape
