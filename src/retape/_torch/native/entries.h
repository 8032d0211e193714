// What became of each storage, for the report. Most steps never ask, so rows are made on demand.
#pragma once

#include "graph.h"

namespace retape {

inline py::tuple tagged_views(const Record& record) {
  py::list views;
  for (const auto& [names, layout] : record.views) {
    if (names->has_tags()) views.append(py::make_tuple(names, layout->to_python()));
  }
  return py::tuple(views);
}

class Entry {
 public:
  explicit Entry(Ptr<Record> record)
      : record_(std::move(record)),
        fate_(record_->unread ? "unread" : "released"),
        held_(record_->packed_bytes) {
    auto value = record_->value.lock();
    if (!value) return;
    held_ += value->charged ? value->nbytes : 0;
    policy_ = value->policy, cause_ = value->cause, inexact_ = value->inexact;
    if (value->is_packed()) {
      held_ += value->packed.attr("charge").attr("nbytes").cast<int64_t>();
      codec_ = value->packed.attr("policy");
    }
    if (value->is_inverted()) inverse_ = value->recipe->name;
    if (held_ || !record_->saved_bytes || value->is_saved()) fate_ = fate_of(*value);
  }

  py::object to_python() const {
    return row(python->entry, record_->module, record_->producer, record_->saved_bytes, held_,
               fate_, policy_, codec_, inverse_, cause_, record_->reason, record_->packed_by,
               inexact_, tagged_views(*record_));
  }

 private:
  static const char* fate_of(const Value& value) {
    if (value.is_packed()) return "packed";
    if (!value.storage && value.recipe) return "dropped";
    if (value.pending) return "lent";
    if (!value.lineage.is_none()) return "chained";
    const bool suspect = value.opaque || value.latent || !value.policy.is_none();
    return !value.recipe && suspect ? "opaque" : "kept";
  }

  Ptr<Record> record_;
  const char* fate_;
  int64_t held_;
  bool inexact_ = false;
  py::object policy_ = py::none(), codec_ = py::none(), inverse_ = py::none(), cause_ = py::none();
};

struct Entries : std::vector<Entry> {};

}  // namespace retape
