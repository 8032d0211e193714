// The pack and unpack hooks. The twin of saved/runtime/engine/saving.py, which has the reasons.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <chrono>

#include "replay.h"

namespace retape {

inline Ptr<Handle> new_handle(Store& store, const at::Tensor& tensor) {
  auto handle = make<Handle>();
  handle->owner = store.weak_owner(), handle->store = &store;
  if (!tensor.is_inference()) handle->watch = tensor.unsafeGetTensorImpl()->version_counter();
  handle->version = version_of(tensor), handle->device = tensor.device();
  handle->position = at::sequence_number::peek();
  if (!store.module_names.empty()) handle->module = current_module(store.module_names);
  return handle;
}

// A node that held its own output would never be freed.
inline py::object without_history(Store& store, py::handle object) {
  if (unwrap(object).is_leaf()) return py::reinterpret_borrow<py::object>(object);
  Working working(store);
  return wrap(unwrap(object).detach());
}

inline void watch_original(Handle& handle, py::handle object) {
  auto& originals = handle.saves->originals;
  for (size_t i = originals.size(); i-- > 0 && i + 4 >= originals.size();) {
    auto known = originals[i].lock();
    if (known && known->strong.is(object) && known->version == handle.version &&
        !known->is_swapped()) {
      handle.original = known;
      return;
    }
  }
  handle.original = make<Original>(Original{py::reinterpret_borrow<py::object>(object),
                                            {},
                                            storage_of(unwrap(object)),
                                            handle.layout,
                                            handle.version});
  originals.push_back(handle.original);
}

// Whether the newest node made the tensor that `handle` saves.
inline bool is_newest(const Handle& handle, py::handle object) {
  const auto* node = torch::autograd::impl::grad_fn_unsafe(unwrap(object));
  return node && int64_t(node->sequence_nr()) + 1 >= handle.position;
}

// Make `handle` one of the saves of the value that the plain tensor `object` views.
inline void bind_save(Store& store, const Ptr<Handle>& handle, py::handle object, bool is_output) {
  const at::Tensor& tensor = unwrap(object);
  auto value = store.identify(tensor);
  handle->layout = Layout(tensor), handle->names = value->named();
  handle->producer = value->producer, handle->is_mask = value->mask;
  const at::TensorBase& self = tensor;
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : self;
  handle->is_leaf = base.requires_grad() && base.is_leaf();
  ++store.saves_made;
  if (value->parameter) {
    handle->is_parameter = true;
    if (tensor.is_view() && !tensor.is_leaf()) {
      handle->weights = Held(tensor.storage());
    } else {
      handle->tensor = without_history(store, object);
    }
    return;
  }
  auto saves = handle->saves = value->saves.lock();
  if (!saves) {
    saves = handle->saves = make<Saves>();
    saves->value = value, value->saves = saves;
  }
  ++saves->count, saves->position = handle->position, handle->writes = saves->writes;
  store.hold(value, tensor.storage());
  auto record = value->record;
  if (!record || record->closed) record = store.open_record(value, handle->module);
  record->saved_bytes = value->nbytes;
  if (record->views.size() < 8) record->views.emplace_back(handle->names, handle->layout);
  handle->record = record, store.module = handle->module;
  store.latest.push_back(handle);
  if (!is_output) {
    watch_original(*handle, object);
    if (value->outside) store.recent.push_back(value);
  }
}

inline void announce(Store& store, const Ptr<Handle>& handle) {
  if (store.notifies) store.ask("saved", handle);
  if (store.met_foreign && !store.function_depth) {
    if (py::object hook = store.foreign_hook()) store.ask("meet", hook, true);
  }
}

// A capsule is far quicker to make than a Handle object, and serves where Python will not look.
inline py::object as_capsule(const Ptr<Handle>& handle) {
  return steal(PyCapsule_New(new Ptr<Handle>(handle), nullptr, [](PyObject* self) {
    delete static_cast<Ptr<Handle>*>(PyCapsule_GetPointer(self, nullptr));
  }));
}

inline Ptr<Handle> handle_in(py::handle packed) {
  if (!PyCapsule_CheckExact(packed.ptr())) return packed.cast<Ptr<Handle>>();
  return *static_cast<Ptr<Handle>*>(PyCapsule_GetPointer(packed.ptr(), nullptr));
}

inline py::object pack(Store& store, py::handle object, bool is_output, bool for_python) {
  Locked locked(store.lock);
  const at::Tensor& tensor = unwrap(object);
  auto handle = new_handle(store, tensor);
  // This comes first, because the owner's weak references are to it.
  py::object packed = for_python || store.notifies ? py::cast(handle) : as_capsule(handle);
  // Gradients are off inside this hook, so only the pass itself can tell whether it builds a graph.
  const bool quiet =
      store.backward != -1 && backward_id() == store.backward && !store.differentiable;
  const bool managed = store.open && !store.busy && !quiet;
  if (!managed || !is_plain(tensor)) {
    handle->tensor = without_history(store, object);
    handle->is_parameter = py::isinstance(object, python->parameter);
    store.ask("saved_as_is", handle, managed);
  } else if (store.in_operator) {
    // Autograd saves a result before the recorder has seen it.
    store.unbound.emplace_back(handle, py::reinterpret_borrow<py::object>(object));
  } else {
    is_output = is_output || (is_newest(*handle, object) && !python->is_checkpoint().cast<bool>());
    bind_save(store, handle, object, is_output);
    announce(store, handle);
  }
  return packed;
}

inline Held restore(Store& store, Handle& handle, int64_t backward) {
  auto saves = handle.saves;
  auto value = saves->value;
  if (backward != -1 && store.node != handle.position) store.enter_node(handle.position);
  Held storage = value->storage;
  if (!storage) {
    const auto start = std::chrono::steady_clock::now();
    storage = fetch(store, value);
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    store.replay_seconds += spent.count();
  }
  if (storage.nbytes() < value->nbytes) store.ask("refuse", "freed", value);
  if (backward != -1) {
    if (std::exchange(saves->last_pass, backward) != backward) saves->unpacked = 0;
    if (std::exchange(handle.last_pass, backward) != backward) ++saves->unpacked;
  }
  if (backward != -1 && store.differentiable && store.open && !saves->frozen) {
    // What the node computes from it is being recorded.
    if (!store.sharded) value->epoch = store.epoch;
    if (!value->is_linked()) store.link(value, storage.impl);
    if (value->storage) store.hold(value, storage.storage());
  } else if (value->restored && (backward == -1 || saves->is_spent(backward))) {
    const bool remade = value->is_packed() || (value->recipe && value->lineage.is_none());
    if (remade && !is_awaited(*value)) store.drop(value);
  }
  if (backward != -1 && value->charged && !std::exchange(value->in_use, true)) {
    store.in_use += value->nbytes, store.lent.push_back(value), value->touch();
  }
  if (store.excess() > 0) store.ask("make_room");
  if (store.prefetches) store.ask("prefetch", handle.position);
  store.sample(store.journal->held - store.in_use, true);
  return storage;
}

inline py::object unpack(const Ptr<Handle>& handle) {
  Store& store = *handle->store;
  Locked locked(store.lock);
  const int64_t backward = backward_id();
  if (backward != -1 && backward != store.backward && !store.busy) {
    store.backward = backward, store.differentiable = c10::GradMode::is_enabled();
    store.enter_node(std::nullopt);
    store.ask("begin_backward");
  }
  const auto& saves = handle->saves;
  const bool frozen = saves && saves->frozen && saves->writes == handle->writes;
  if (!frozen && handle->watch && handle->watch->current_version() != handle->version) {
    store.ask("refuse_written", handle, handle->watch->current_version());
  }
  py::object result = handle->held_tensor();
  if (!frozen && handle->original && handle->original->is_swapped()) {
    result = handle->original->strong;
  } else if (result.is_none()) {
    Working working(store);
    at::Tensor tensor;
    try {
      if (saves) {
        tensor = handle->layout->on(restore(store, *handle, backward).storage());
      } else {
        tensor = unwrap(result = store.ask("restore", handle));
      }
      if (backward == -1) store.ask("finish_checks");
    } catch (py::error_already_set& error) {
      store.ask("explain", handle, error.value());
      throw;
    }
    // So that autograd notices if a backward formula writes to it.
    if (!frozen && handle->watch && is_plain(tensor) && !tensor.is_inference() &&
        !tensor.requires_grad()) {
      if (!result.is_none()) tensor = Layout(tensor)->on(tensor.storage());
      tensor.unsafeGetTensorImpl()->set_version_counter(*handle->watch);
      result = py::none();
    }
    if (result.is_none()) result = wrap(tensor);
  }
  if (backward != -1 && store.dial && !store.busy) store.dial->before_node(handle->position);
  return result;
}

}  // namespace retape
