// The commands through which Python changes a store. `Store` in saved/store says what each
// does. Python holds the lock of the store during a command.
#pragma once

#include "dispatch.h"

namespace retape {

// Blocks.

inline void set_options(Store& store, py::handle given) {
  store.options = {
      .records = given.attr("records").cast<bool>(),
      .undoes = given.attr("undoes").cast<bool>(),
      .describes_saves = given.attr("describes_saves").cast<bool>(),
      .finds_consumers = given.attr("finds_consumers").cast<bool>(),
      .model = given.attr("model").cast<Ptr<Model>>(),
      .records_beyond = given.attr("records_beyond").cast<int64_t>(),
  };
}

inline void open_block(Store& store, py::object hook, std::optional<c10::Device> accelerator) {
  store.own_hook = std::move(hook);
  store.open = true;
  if (accelerator) store.streams.is_current(*accelerator);
  start_watching(store);
}

inline void close_block(Store& store, bool keeps_watching) {
  if (!std::exchange(store.open, false)) return;
  store.own_hook = py::object();
  if (!keeps_watching) stop_watching(store);
}

inline void end_forward(Store& store) {
  store.end_epoch();
  store.settle_all();
  for (const auto& limiter : store.limiters) limiter->measure();
  store.sample(store.ledger->held, /*in_backward=*/false);
}

inline void end_backward(Store& store) {
  store.enter_node(std::nullopt);
  store.make_room();
  store.sample(store.ledger->held, true);
  for (const auto& limiter : store.limiters) limiter->measure();
}

// Limits.

inline Ptr<Limiter> add_limiter(Store& store, c10::Device device) {
  // Once an accelerator computes, a peak is about accelerators.
  std::erase_if(store.limiters, [](auto& limiter) { return limiter->device.is_cpu(); });
  store.limiters.push_back(std::make_shared<Limiter>(store, device));
  join_step(store);
  return store.limiters.back();
}

// Return the bytes of the weights that are trained, and of those that have no gradient yet.
inline std::pair<int64_t, int64_t> begin_limiting(Limiter& limiter, const Model* model,
                                                  py::iterable others, bool is_new_step) {
  std::vector<at::Tensor> lasting = tensors_in(others);
  int64_t trained = 0, coming = 0;
  ska::flat_hash_set<c10::TensorImpl*> seen;
  for (const at::Tensor& weight : model ? model->weights() : std::vector<at::Tensor>()) {
    if (weight.device() != limiter.device) continue;
    if (!seen.insert(weight.unsafeGetTensorImpl()).second) continue;
    lasting.push_back(weight);
    if (!weight.requires_grad() || !weight.is_leaf()) continue;
    const int64_t nbytes = weight.numel() * weight.element_size();
    trained += nbytes;
    if (weight.grad().defined()) {
      lasting.push_back(weight.grad());
    } else {
      coming += nbytes;
    }
  }
  limiter.begin_block(lasting, is_new_step);
  return {trained, coming};
}

// Its kernels may read any argument through a pointer, and allocate where no operator is seen.
inline void begin_region(Limiter& limiter, py::str name, py::iterable arguments, bool compiled) {
  const auto tensors = tensors_in(arguments);
  CallInfo info{CallInfo::kRegion, name};
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain(tensor)) continue;
    info.uses(storage_of(tensor));
    if (compiled && !parameter_of(tensor)) info.estimate += tensor.nbytes();
  }
  ScopedValue<RunningCall> running(running_call,
                                   {backward_id() == -1 ? "forward" : "backward", name});
  limiter.begin_call(info);
}

inline void end_region(Limiter& limiter, py::iterable objects) {
  const auto tensors = tensors_in(objects);
  Results results;
  for (const auto& tensor : tensors) {
    if (is_plain(tensor)) results.push_back(storage_of(tensor));
  }
  limiter.end_call(results);
}

// Rules and packing.

inline Ptr<Value> tag(Store& store, const at::Tensor& tensor, py::str name, py::dict fields,
                      bool anchor) {
  auto value = store.identify(tensor);
  const py::object layout = Layout(tensor)->to_python();
  py::list entries;
  for (py::handle entry : value->names()->entries) {
    const auto known = py::reinterpret_borrow<py::tuple>(entry);
    if (!layout.equal(known[0]) || !name.equal(known[1])) entries.append(entry);
  }
  entries.append(py::make_tuple(layout, name, fields));
  value->names()->entries = py::tuple(entries);
  if (anchor && !value->is_parameter()) {
    value->rule.anchor = Anchor::kTagged;
    store.hold(value, tensor.storage());
  }
  return value;
}

inline std::vector<Ptr<Handle>> waiting_saves(Store&, const Value& value) {
  std::vector<Ptr<Handle>> found;
  const auto saves = value.saves.lock();
  if (!saves) return found;
  for (const auto& weak : saves->waiting) {
    auto handle = weak.lock();
    if (handle && handle->saves) found.push_back(std::move(handle));
  }
  return found;
}

inline void assign(Store&, const Ptr<Value>& value, int treatment, py::object policy) {
  value->rule.treatment = Treatment(treatment);
  value->rule.policy = std::move(policy);
  value->rule.fixed |= value->rule.treatment == Treatment::kKeep;
  value->mark_changed();
}

inline void mark_resolved(Store&, Value& value) {
  if (auto saves = value.saves.lock()) saves->waiting.clear();
}

inline void settle_again(Store& store, const Ptr<Value>& value) {
  if (value->is_charged()) store.settle(value, /*is_last_chance=*/false);
}

inline void explain(Store&, Value& value, py::str reason) {
  if (value.label.record) value.label.record->reason = reason;
}

inline Ptr<Value> evictable(Store& store, int64_t id) {
  auto value = store.by_id(id);
  return value && value->is_evictable() ? value : nullptr;
}

// Return the tagged value that `copy` can be remade from, if any.
inline Ptr<Value> tagged_source(Store&, const Ptr<Value>& copy) {
  Ptr<Value> source = copy;
  while (source->rule.anchor != Anchor::kTagged || source == copy) {
    const auto& names = source->label.names;
    if (!source->recipe || source->recipe->action || !names || !names->source) return nullptr;
    source = source->recipe->parents[0];
  }
  return source;
}

inline void replace_by_packed(Store& store, const Ptr<Value>& value, py::object packed) {
  if (!value->storage) return;
  // The gaps of a workspace may have changed since its last checksum, if it was replayed.
  if (!value->check.checksum || value->is_workspace())
    value->check.checksum = store.checksum(value->storage);
  if (value->is_workspace()) store.prepare_workspace(*value);
  value->set_packed(std::move(packed));
  value->release();
}

inline void forget_packed(Store& store, const Ptr<Value>& value) {
  if (!value->recipe && !value->storage) fetch(store, value);
  value->set_packed({});
  if (!value->storage) store.schedule(value);
}

inline void hand_over(Store&, const Ptr<Handle>& handle, py::object packed, py::object packed_by,
                      int64_t nbytes) {
  if (handle->record && !packed_by.is_none()) {
    handle->record->packed_by = packed_by;
    handle->record->packed_bytes += nbytes;
  }
  handle->hand_over(packed.is_none() ? py::object() : packed);
}

// Inverses.

inline Ptr<Value> own(Store& store, const at::Tensor& tensor, const Value& part_of) {
  auto value = store.new_value(storage_of(tensor), Layout(tensor));
  value->unlink();
  value->storage = StorageRef(tensor.storage());
  value->label.producer = part_of.label.producer;
  value->charge();
  store.list_unsaved(value, "needed to rebuild it", part_of);
  return value;
}

inline void keep_as_root(Store& store, const at::Tensor& tensor) {
  auto value = store.identify(tensor);
  if (value->is_inverted()) return;
  value->make_root();
  store.depend_on(value, tensor);
}

inline void seal(Store& store, Value& value, c10::Storage storage) {
  value.check.checksum = store.checksum(StorageRef(std::move(storage)));
}

inline void invert(Store& store, const Ptr<Value>& value, py::object action) {
  auto recipe = recipe_for(store.ledger, action, nullptr);
  recipe->inverse = true;
  recipe->add_result(value, 0);
  value->inverse.drifts = !recipe->exact;
  value->stop_checking_version();
  if (!waiting_saves(store, *value).empty() && value->live_storage())
    store.listener.call("apply_rules", value);
  value->release();
  value->set_packed({});
}

// An argument that is only kept may be shared by several chains.
inline void join_chain(Store& store, const Ptr<Value>& value, Values sources) {
  std::erase_if(sources, [](auto& source) { return source->is_parameter(); });
  auto& chain = value->inverse.chain;
  for (const auto& source : sources) {
    if (!chain && source->is_inverted()) chain = source->inverse.chain;
  }
  if (!chain) chain = std::make_shared<Chain>();
  chain->capacity = std::max(chain->capacity, 2 * sources.size());
  for (const auto& source : sources) {
    if (!source->inverse.chain) source->inverse.chain = chain;
    source->inverse.longest = std::max(source->inverse.longest, value->inverse.longest + 1);
  }
  store.list_unsaved(value, "rebuild()", *value);
}

inline Ptr<Value> follow_state(Store& store, const Ptr<Value>& old, const c10::Storage& storage) {
  auto next = store.find(storage.unsafeGetStorageImpl());
  if (!next) return nullptr;
  next->make_root();
  store.hold(next, storage);
  auto& chain = old->inverse.chain;
  if (!chain || !chain->is_buffer) chain = std::make_shared<Chain>(Chain{.is_buffer = true});
  next->inverse.chain = chain;
  return next;
}

}  // namespace retape
