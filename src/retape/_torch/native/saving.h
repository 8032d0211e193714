// The pack and unpack hooks: taking a tensor from autograd, and giving it back.
//
// Unpacking gives what plain autograd would: the saved bits in the saved layout, the object itself
// if its `.data` was replaced, or an error if its version has risen.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <chrono>

#include "roots.h"

namespace retape {

// The operator that this thread's recorder is running. Autograd saves its results before the
// recorder has seen them, so its saves wait here.
struct OperatorInProgress {
  Store* store;
  c10::SmallVector<Ptr<Handle>, 3> saves;
  c10::SmallVector<Value*, 2> written;
  std::optional<py::object> module;  // looked up once for all its saves
};
inline thread_local OperatorInProgress* operator_in_progress = nullptr;

inline py::object running_module(Store& store) {
  const auto& model = store.options.model;
  if (!model) return {};
  OperatorInProgress* const call = operator_in_progress;
  if (!call || call->store != &store) return model->running_module();
  if (!call->module) call->module = model->running_module();
  return *call->module;
}

// A node that held its own output would never be freed.
inline py::object without_history(Store& store, py::handle object) {
  if (unwrap(object).is_leaf()) return py::reinterpret_borrow<py::object>(object);
  Working working(store);
  return wrap(unwrap(object).detach());
}

// Give `handle` an `Original`, which it shares with a recent save of the same object.
inline void watch_original(Handle& handle, py::handle object) {
  constexpr size_t kMostSearched = 4;
  auto& originals = handle.saves->originals;
  const size_t oldest = originals.size() - std::min(originals.size(), kMostSearched);
  for (size_t i = originals.size(); i-- > oldest;) {
    auto known = originals[i].lock();
    const bool is_same = known && known->strong.is(object) && known->version == handle.version;
    if (is_same && !known->is_swapped()) {
      handle.original = known;
      return;
    }
  }
  handle.original =
      make_pooled<Original>(Original{.strong = py::reinterpret_borrow<py::object>(object),
                                     .storage = storage_of(unwrap(object)),
                                     .layout = handle.layout,
                                     .version = handle.version});
  originals.push_back(handle.original);
}

// Whether the newest node made the tensor that `handle` saves.
inline bool is_newest(const Handle& handle, py::handle object) {
  const auto* node = torch::autograd::impl::grad_fn_unsafe(unwrap(object));
  return node && int64_t(node->sequence_nr()) + 1 >= handle.position;
}

// Make `handle` one of the saves of the value that the plain tensor `object` views.
inline void bind_save(Store& store, const Ptr<Handle>& handle, py::handle object, bool is_output) {
  constexpr size_t kViewsReported = 8;
  const at::Tensor& tensor = unwrap(object);
  auto value = store.identify(tensor);
  handle->layout = Layout(tensor);
  if (!value->is_parameter() || store.options.describes_saves) {
    const at::TensorBase& base =
        tensor.is_view() ? tensor._base() : static_cast<const at::TensorBase&>(tensor);
    handle->is_leaf = base.requires_grad() && base.is_leaf();
    handle->is_mask = value->is_mask();
    handle->names = value->names();
    handle->producer = value->label.producer;
  }
  handle->module = running_module(store);
  if (value->is_parameter()) {
    handle->is_parameter = true;
    value->weight_saved_in = store.ledger->first_id;
    if (tensor.is_view() && !tensor.is_leaf()) {
      handle->weights = StorageRef(tensor.storage());
    } else {
      handle->tensor = without_history(store, object);
    }
    return;
  }
  // A kernel has filled it unseen, so allocating it again would not bring it back.
  if (value->contents == Contents::kUninitialised) value->make_root();
  auto saves = value->saves.lock();
  if (!saves) {
    saves = make_pooled<Saves>();
    saves->value = value;
    value->saves = saves;
  }
  handle->saves = saves;
  ++saves->count;
  saves->position = handle->position;
  // An operator that saves what it then overwrites has spoilt that save, whatever follows.
  handle->writes = handle->version == version_of(tensor) ? saves->writes : -1;
  store.hold(value, tensor.storage());
  auto record = value->label.record;
  if (!record || record->closed) record = store.open_record(value, handle->module);
  record->saved_bytes = value->nbytes;
  if (record->views.size() < kViewsReported)
    record->views.emplace_back(handle->names, handle->layout);
  handle->record = record;
  store.latest_module = handle->module;
  if (is_output) return;
  watch_original(*handle, object);
  // It may be pending since an earlier block. The original must be let go of when this one ends, or
  // another tape would take the reference for its owner's.
  if (value->owner == Owner::kCaller) store.settle_at_end(value);
}

// Queue a save for the rules and hooks.
inline void describe_save(Store& store, const Ptr<Handle>& handle) {
  if (store.options.describes_saves) {
    handle->notes = store.listener.call("saved", handle);
    if (handle->saves) handle->saves->waiting.push_back(handle);
  }
  if (store.met_other_hooks && !store.region) {
    if (py::object hook = store.other_hook()) store.listener.call("other_hooks", hook, true);
  }
}

inline Ptr<Handle> new_handle(Store& store, const at::Tensor& tensor) {
  auto handle = make_pooled<Handle>();
  handle->listener = store.listener.object();
  handle->store = &store;
  if (!tensor.is_inference()) handle->counter = tensor.unsafeGetTensorImpl()->version_counter();
  handle->version = version_of(tensor);
  handle->device = tensor.device();
  handle->position = at::sequence_number::peek();
  return handle;
}

inline py::object pack(Store& store, py::handle object, bool for_python) {
  Locked locked(store.lock);
  const at::Tensor& tensor = unwrap(object);
  auto handle = new_handle(store, tensor);
  // This comes first, because the listener's weak references are to it.
  const bool is_inspected = for_python || store.options.describes_saves;
  py::object packed = is_inspected ? py::cast(handle) : capsule_of(handle);
  // Autograd saves only with gradients on, so even in backward this save is part of a forward pass.
  const bool managed = store.open && !store.busy;
  if (!managed || !is_plain(tensor)) {
    handle->tensor = without_history(store, object);
    handle->is_parameter = py::isinstance(object, python->parameter);
    handle->module = running_module(store);
    if (!store.busy) {
      handle->notes = store.listener.call("saved", handle);
      store.listener.call("saved_special", handle, managed);
    }
  } else if (operator_in_progress && operator_in_progress->store == &store) {
    // A kernel that runs autograd inside unpacks it sooner.
    handle->tensor = py::reinterpret_borrow<py::object>(object);
    operator_in_progress->saves.push_back(handle);
  } else {
    // `checkpoint` saves its inputs with no node of its own.
    const bool is_output = is_newest(*handle, object) && !python->is_checkpoint().cast<bool>();
    bind_save(store, handle, object, is_output);
    if (handle->original) handle->original->for_function |= for_python;
    describe_save(store, handle);
  }
  return packed;
}

// Account for a plain tensor inside a special one that was saved. It cannot be evicted.
inline Ptr<Handle> hold_part(Store& store, py::handle object) {
  auto handle = new_handle(store, unwrap(object));
  bind_save(store, handle, object, true);
  if (handle->saves) {
    handle->saves->value->rule.treatment = Treatment::kKeep;
    handle->saves->value->rule.fixed = true;
    handle->record->reason = py::str("not a plain tensor");
  }
  return handle;
}

// Return the storage of a save. Outside a backward pass, `backward` is -1.
inline StorageRef restore(Store& store, Handle& handle, int64_t backward) {
  auto saves = handle.saves;
  auto value = saves->value;
  const bool in_backward = backward != -1;
  if (in_backward && store.node != handle.position) store.enter_node(handle.position);
  StorageRef storage = value->storage;
  if (!storage) {
    const auto start = std::chrono::steady_clock::now();
    storage = fetch(store, value);
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    store.stats.replay_seconds += spent.count();
  }
  if (storage.nbytes() < value->nbytes) store.listener.call("refuse", "freed", value);
  if (in_backward) {
    if (std::exchange(saves->last_pass, backward) != backward) saves->unpacked = 0;
    if (std::exchange(handle.last_pass, backward) != backward) ++saves->unpacked;
  }
  if (in_backward && store.differentiable && store.open && !saves->frozen) {
    // What the node computes from it is being recorded.
    if (!store.sharded) value->epoch = store.epoch;
    if (!value->is_linked()) store.link(value, storage.impl);
    if (value->storage) store.hold(value, storage.storage());
  } else if (value->restored && (!in_backward || saves->is_spent(backward))) {
    // Nothing else is going to unpack it, so it goes back to how it was kept.
    const bool can_be_remade = value->packed || (value->recipe && !value->inverse.chain);
    if (can_be_remade && !is_awaited(*value)) store.drop(value);
  }
  if (in_backward) store.mark_in_use(value);
  store.make_room();
  if (store.prefetches) store.listener.call("prefetch", handle.position);
  store.sample(store.ledger->held - store.in_use, true);
  return storage;
}

inline void begin_backward(Store& store, int64_t backward) {
  store.backward = backward;
  store.differentiable = c10::GradMode::is_enabled();
  store.enter_node(std::nullopt);
  for (const auto& limiter : store.limiters) limiter->begin_backward();
  store.listener.call("begin_backward");
}

inline py::object unpack(const Ptr<Handle>& handle) {
  Store& store = *handle->store;
  Locked locked(store.lock);
  const int64_t backward = backward_id();
  if (backward != -1 && !store.busy) {
    if (backward != store.backward) begin_backward(store, backward);
    if (store.is_limited()) join_step(store);
    if (const auto limiter = find_limiter(store, at::kCPU)) limiter->measure();
  }
  const auto& saves = handle->saves;
  const bool frozen = saves && saves->frozen && saves->writes == handle->writes;
  const bool checked = !frozen && handle->counter;
  if (checked && handle->counter->current_version() != handle->version) {
    store.listener.call("refuse_written", handle, handle->counter->current_version());
  }
  const auto& original = handle->original;
  if (!frozen && original && original->is_swapped()) return original->strong;
  if (py::object held = handle->held_tensor()) return held;

  Working working(store);
  py::object from_python;
  at::Tensor tensor;
  try {
    if (saves) {
      tensor = handle->layout->on(restore(store, *handle, backward).storage());
    } else {
      from_python = store.listener.call("unpack_save", handle);
      tensor = unwrap(from_python);
    }
    if (backward == -1) store.listener.call("finish_checks");
  } catch (py::error_already_set& error) {
    store.listener.call("explain", handle, error.value());
    throw;
  }
  const bool takes_counter = is_plain(tensor) && !tensor.is_inference() && !tensor.requires_grad();
  if (!checked || !takes_counter) return from_python ? from_python : wrap(tensor);
  // With the original's version counter, autograd notices if a backward formula writes to it.
  if (from_python) tensor = Layout(tensor)->on(tensor.storage());
  tensor.unsafeGetTensorImpl()->set_version_counter(*handle->counter);
  return wrap(tensor);
}

}  // namespace retape
