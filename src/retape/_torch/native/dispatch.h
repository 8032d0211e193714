// Seeing operators: a fallback on a dispatch key that is on while a tape watches this thread.
//
// The key is above autocast, autograd and functorch's wrappers. Views fall through it. Composite
// operators, casts and transforms are handed on with the key still on, so it sees the plain calls
// that they make in the end.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/PyInterpreter.h>

#include "recorder.h"

namespace retape {

// Unlike a thread_local, this slot follows a backward pass onto the engine's threads.
inline const std::string kSlot = "retape";

// Return the store that watches this thread, which may be gone.
inline const Weak<Store>* watching() {
  using at::impl::ThreadLocalPythonObjects;
  if (!ThreadLocalPythonObjects::contains(kSlot)) return nullptr;
  PyObject* capsule = ThreadLocalPythonObjects::get(kSlot)->ptr(getPyInterpreter());
  if (capsule == Py_None) return nullptr;
  return &in_capsule<Weak<Store>>(capsule);
}

// The engine copies these objects for each node, so leave none behind where torch can erase one.
template <class Objects = at::impl::ThreadLocalPythonObjects>
void set_watching(Store* store) {
  c10::impl::tls_set_dispatch_key_included(kRecorderKey, store);
  if constexpr (requires { Objects::erase(kSlot); }) {
    if (!store) return Objects::erase(kSlot);
  }
  py::object capsule = store ? capsule_of(store->weak_from_this()) : py::none();
  Objects::set(kSlot,
               std::make_shared<c10::SafePyObject>(capsule.release().ptr(), getPyInterpreter()));
}

inline void start_watching(Store& store) {
  set_watching(&store);
  store.is_watching = true;
  if (!store.is_limited()) return;
  HostAllocator::get();
  join_step(store);
}

inline void stop_watching(Store& store) {
  store.is_watching = false;
  const Weak<Store>* current = watching();
  if (current && current->lock().get() == &store) set_watching(nullptr);
}

inline bool is_composite(const c10::OperatorHandle& op, std::initializer_list<DispatchKey> on) {
  auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  return has(DispatchKey::CompositeImplicitAutograd) && std::none_of(on.begin(), on.end(), has) &&
         !has(DispatchKey::CompositeExplicitAutograd);
}

// Whether the call only leads to others: it has no kernel for its backend, below autograd.
inline bool only_calls_others(const c10::OperatorHandle& op, DispatchKeySet keys) {
  if (!keys.has(DispatchKey::Dense)) return false;
  const auto backend =
      c10::toRuntimePerBackendFunctionalityKey(DispatchKey::Dense, keys.highestBackendKey());
  return is_composite(op, {backend}) || !op.hasComputedKernelForDispatchKey(backend);
}

inline bool is_tracing() {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  return TorchDispatchModeTLS::any_modes_set() &&
         (TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL));
}

// The kernels of these keys call the dispatcher again, with plainer tensors.
constexpr DispatchKeySet kCallsAgain =
    c10::autocast_dispatch_keyset |
    DispatchKeySet({DispatchKey::FuncTorchDynamicLayerBackMode, DispatchKey::FuncTorchGradWrapper,
                    DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchVmapMode,
                    DispatchKey::Batched, DispatchKey::Functionalize});

inline void redispatch_unlocked(const c10::OperatorHandle& handle, DispatchKeySet keys,
                                torch::jit::Stack* stack) {
  py::gil_scoped_release unlocked;
  handle.redispatchBoxed(keys, stack);
}

inline void watch_call(Store& store, const Operator& op, const c10::OperatorHandle& handle,
                       DispatchKeySet keys, torch::jit::Stack* stack) {
  auto hand_on = [&] { redispatch_unlocked(handle, keys, stack); };
  const Arguments arguments = torch::jit::last(*stack, op.schema.arguments().size());
  const c10::Device device = device_of(op, arguments);
  if (device.is_meta() || (store.busy && locks_held)) return hand_on();
  const bool is_harmless = op.only_reads() && !store.region && store.in_plain_backward();
  if (store.open && !is_harmless) return Recording({store, op, handle, keys, *stack, device}).run();
  // Outside a forward pass, only the limit is kept.
  ScopedValue<RunningCall> running(running_call,
                                   {backward_id() == -1 ? "after the block" : "backward", op.name});
  run_operator(store, op, device, *stack, hand_on);
}

inline void watch(Store& store, const c10::OperatorHandle& handle, DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const Operator& op = describe(handle);
  std::vector<size_t> cuts;
  if (op.takes_lists && store.has_peak) {
    const Arguments arguments = torch::jit::last(*stack, op.schema.arguments().size());
    Locked locked(store.lock);
    const auto limiter = limiter_of(store, device_of(op, arguments));
    if (limiter && limiter->moves()) cuts = cuts_for(*limiter, op, arguments);
  }
  if (cuts.empty()) return watch_call(store, op, handle, keys, stack);
  run_in_pieces(op, *stack, cuts,
                [&](auto& piece) { watch_call(store, op, handle, keys, &piece); });
}

// `weight.detach()` has no base to show that it is a parameter, so note that beforehand.
inline void watch_detach(Store& store, const c10::OperatorHandle& handle, DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const at::Tensor& tensor = stack->back().toTensor();
  if (store.open && is_plain(tensor) && parameter_of(tensor)) {
    Locked locked(store.lock);
    if (store.open && !store.busy) store.identify(tensor);
  }
  redispatch_unlocked(handle, keys, stack);
}

// The kernel of the key. `has_kernel` says that the operator is known to have one for its backend.
template <auto watcher, bool has_kernel = false>
void fallback(const c10::OperatorHandle& handle, DispatchKeySet keys, torch::jit::Stack* stack) {
  using c10::impl::tls_is_dispatch_key_excluded;
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kRecorderKey);
  const Weak<Store>* weak = watching();
  const bool unseen = !weak || keys.has_backend(c10::BackendComponent::MetaBit) ||
                      tls_is_dispatch_key_excluded(DispatchKey::Python) || is_tracing();
  if (unseen) return handle.redispatchBoxed(keys, stack);
  const bool is_seen_later =
      overlaps(keys, kCallsAgain) || (!has_kernel && only_calls_others(handle, keys));
  if (is_seen_later) return handle.redispatchBoxed(keys, stack);
  if (weak->expired() && backward_id() == -1) {
    with_python([] { set_watching(nullptr); });
    return handle.redispatchBoxed(keys, stack);
  }
  c10::impl::ExcludeDispatchKeyGuard unwatched(kRecorderKey);
  const bool inside_kernel =
      operator_in_progress && tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
  if (inside_kernel) return handle.redispatchBoxed(keys, stack);
  with_python([&] {
    const Ptr<Store> store = weak->lock();
    const py::object alive = store ? store->listener.object() : py::none();
    if (!alive.is_none()) return watcher(*store, handle, keys, stack);
    redispatch_unlocked(handle, keys, stack);
  });
}

inline bool is_view(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  const auto* alias = returns.empty() ? nullptr : returns[0].alias_info();
  // The last two return their input's storage, though their schemas do not say so.
  return (alias && !schema.is_mutable()) || schema.name() == "aten::_unsafe_view" ||
         schema.name().starts_with("aten::unsafe_split");
}

inline void register_key() {
  using c10::KernelFunction;
  auto& dispatcher = c10::Dispatcher::singleton();
  TORCH_CHECK(!dispatcher.hasBackendFallbackForDispatchKey(kRecorderKey),
              "another library, such as torchdistx, has taken the dispatch key DeferredInit");
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  registrations.push_back(dispatcher.registerFallback(
      kRecorderKey, KernelFunction::makeFromBoxedFunction<&fallback<watch>>(), "retape"));
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op) continue;
    KernelFunction kernel;
    if (name.name == "aten::detach") {
      kernel = KernelFunction::makeFromBoxedFunction<&fallback<watch_detach, true>>();
    } else if (is_view(op->schema()) ||
               is_composite(*op, {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::XPU,
                                  DispatchKey::MPS, DispatchKey::PrivateUse1})) {
      kernel = KernelFunction::makeFallthrough();
    } else if (!op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      kernel = KernelFunction::makeFromBoxedFunction<&fallback<watch, true>>();
    } else {
      continue;
    }
    registrations.push_back(dispatcher.registerImpl(name, kRecorderKey, std::move(kernel),
                                                    std::nullopt, nullptr, "retape"));
  }
}

}  // namespace retape
