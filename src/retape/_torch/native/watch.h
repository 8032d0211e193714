// Watching operators: a fallback on a dispatch key that is on while a block is open.
//
// The key is above autocast and autograd. Views and composite operators fall through it, so it sees
// what those call. An operator that only reads plain tensors is recorded here. For any other, the
// Python recorder's dispatch mode is switched on for the length of the call, so that each rare
// case is written once.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>

#include "saving.h"

namespace retape {

// Unlike a thread_local, this follows a backward pass onto the engine's threads.
inline const std::string kSlot = "retape";
constexpr int64_t kLongestQuietChain = 32;

inline thread_local Store* opened_here = nullptr;

inline Store* current_store() {
  using at::impl::ThreadLocalPythonObjects;
  if (opened_here) return opened_here;
  if (!ThreadLocalPythonObjects::contains(kSlot)) return nullptr;
  PyObject* capsule = ThreadLocalPythonObjects::get(kSlot)->ptr(getPyInterpreter());
  return capsule == Py_None ? nullptr : static_cast<Store*>(PyCapsule_GetPointer(capsule, nullptr));
}

// The engine copies these objects for each node, so leave none behind where torch can erase one.
template <class Objects = at::impl::ThreadLocalPythonObjects>
void set_current(py::object capsule) {
  c10::impl::tls_set_dispatch_key_included(kKey, !capsule.is_none());
  opened_here = capsule.is_none()
                    ? nullptr
                    : static_cast<Store*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if constexpr (requires { Objects::erase(kSlot); }) {
    if (capsule.is_none()) return Objects::erase(kSlot);
  }
  Objects::set(kSlot,
               std::make_shared<c10::SafePyObject>(capsule.release().ptr(), getPyInterpreter()));
}

inline bool is_aten(const c10::OperatorName& name) {
  return name.name.compare(0, 6, "aten::") == 0;
}

// Other operators are not cached, because they can be defined anew.
inline const Operator* describe(const c10::OperatorHandle& handle) {
  static auto& known = *new ska::flat_hash_map<c10::OperatorHandle, const Operator*>;
  if (auto found = known.find(handle); found != known.end()) return found->second;
  const auto& name = handle.operator_name();
  if (!is_aten(name)) return nullptr;
  py::object op = python->describe(name.name.substr(6), name.overload_name);
  if (op.is_none()) return nullptr;
  auto flag = [&](const char* field) { return op.attr(field).cast<bool>(); };
  auto number = [&](const char* field) { return op.attr(field).cast<int>(); };
  Operator made{op,
                op.attr("name"),
                flag("quick"),
                flag("quick_if_untrusted"),
                flag("replayable"),
                flag("asks_off_cpu"),
                flag("lowered_inside"),
                flag("shape_only"),
                flag("first_output_only"),
                flag("keeps_two_values"),
                flag("updates"),
                flag("returns_gradients"),
                number("copies"),
                number("product"),
                number("dropout")};
  return known[handle] = new Operator(std::move(made));
}

inline bool writes(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  return std::any_of(arguments.begin(), arguments.end(),
                     [](auto& a) { return a.alias_info() && a.alias_info()->isWrite(); });
}

inline bool is_composite(const c10::OperatorHandle& op, std::initializer_list<DispatchKey> on) {
  auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  return has(DispatchKey::CompositeImplicitAutograd) && std::none_of(on.begin(), on.end(), has) &&
         !has(DispatchKey::CompositeExplicitAutograd) && !writes(op.schema());
}

// Calls `visit(tensor, argument, item)` for each tensor, where item is -1 outside a list.
template <class Visit>
void each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  auto one = [&](const c10::IValue& value, int argument, int item) {
    if (!value.isTensor()) return;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      visit(tensor, argument, item);
    }
  };
  for (size_t argument = 0; argument < values.size(); ++argument) {
    if (!values[argument].isList()) {
      one(values[argument], argument, -1);
      continue;
    }
    int item = 0;
    for (const auto& value : values[argument].toListRef()) one(value, argument, item++);
  }
}

// One call of an operator that only reads plain tensors.
class Watched {
 public:
  Watched(Store& store, const Operator& op, const c10::OperatorHandle& handle,
          torch::jit::Stack& stack)
      : store_(store),
        op_(op),
        handle_(handle),
        stack_(stack),
        arguments_(torch::jit::last(stack, handle.schema().arguments().size())),
        eager_(c10::AutogradState::get_tls_state().get_fw_grad_mode()),
        quiet_(!c10::GradMode::is_enabled()) {}

  bool is_quick() const {
    if (store_.detailed || (store_.undoes && op_.updates)) return false;
    if (!op_.quick) return op_.quick_if_untrusted && !eager_;
    bool on_cpu = true;
    if (op_.asks_off_cpu) each_tensor(arguments_, [&](auto& t, int, int) { on_cpu &= t.is_cpu(); });
    if (!on_cpu) return !eager_;
    if (op_.dropout >= 0 && arguments_[op_.dropout].toDouble() != 0) return !eager_;
    // A frozen convolution saves its input only for its shape.
    return op_.product != Operator::kConvolution || arguments_[1].toTensor().requires_grad() ||
           !arguments_[0].toTensor().requires_grad();
  }

  // Tell the dial what is coming. Return false if Python has to see the arguments to know.
  bool is_expected() const {
    uint64_t key = reinterpret_cast<uintptr_t>(&op_);
    for (const auto& value : arguments_) {
      for (const auto& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
        if (item.isInt()) key = mix(key, item.toInt());
        if (item.isDouble()) key = mix(key, std::hash<double>()(item.toDouble()));
      }
    }
    each_tensor(arguments_, [&](const at::Tensor& tensor, int, int) {
      for (int64_t n : tensor.sizes()) key = mix(key, n);
      key = mix(key, 2 * int(tensor.scalar_type()) + tensor.requires_grad());
      key = mix(key, 2 * storage_of(tensor)->nbytes() + tensor.is_contiguous());
    });
    return store_.dial->before_known(mix(key, quiet_));
  }

  void run(DispatchKeySet keys) {
    find_source();
    const bool anchored = source_ && (source_->anchor || source_->anchored);
    if (eager_ && op_.replayable && (store_.records || anchored)) record();
    const size_t first = stack_.size() - arguments_.size();
    auto bind_saves = [&] {
      store_.in_operator = false;
      for (const auto& [handle, tensor] : std::exchange(store_.unbound, {})) {
        if (handle.use_count() == 1) continue;
        bind_save(store_, handle, tensor, is_newest(*handle, tensor));
        announce(store_, handle);
      }
    };
    try {
      store_.in_operator = true;
      py::gil_scoped_release unlocked;
      handle_.redispatchBoxed(keys, &stack_);
    } catch (...) {
      py::error_scope pending;
      bind_saves();
      throw;
    }
    if (!op_.anonymous) enter_results(c10::ArrayRef(stack_).slice(first), anchored);
    bind_saves();
  }

 private:
  void find_source() {
    if (op_.copies == Operator::kNo) return;
    const c10::IValue* first = &arguments_[0];
    if (op_.copies == Operator::kRepeated) {
      const auto pieces = first->toListRef();
      auto same = [&](auto& piece) { return piece.toTensor().is_same(pieces[0].toTensor()); };
      if (pieces.empty() || !std::all_of(pieces.begin(), pieces.end(), same)) return;
      first = &pieces[0];
    } else if (op_.copies == Operator::kScaled && arguments_[1].isTensor() &&
               arguments_[1].toTensor().dim()) {
      return;
    }
    if (!first->isTensor() || !store_.find(storage_of(first->toTensor()))) return;
    source_ = store_.identify(first->toTensor()), source_layout_ = Layout(first->toTensor());
  }

  void record() {
    c10::SmallVector<Ptr<Value>, 4> values;
    bool repeatable = !(op_.lowered_inside && is_autocasting());
    each_tensor(arguments_, [&](const at::Tensor& tensor, int argument, int) {
      auto value = op_.shape_only && !argument ? nullptr : store_.identify(tensor);
      repeatable &= !(value && value->undefined);
      if (value && quiet_) {
        const auto& source = value->recipe ? value->recipe : value->latent;
        repeatable &=
            source ? source->quiet_depth < kLongestQuietChain : value->parameter || value->outside;
      }
      values.push_back(std::move(value));
    });
    if (!repeatable) return;
    recipe_ = make<Recipe>(store_.journal);
    recipe_->op = op_.described, recipe_->name = op_.name, recipe_->is_latent = quiet_;
    Call& call =
        recipe_->call.emplace(Call{handle_, arguments_.vec(), {}, c10::get_default_dtype()});
    int index = 0, copied = -1;
    each_tensor(arguments_, [&](const at::Tensor& tensor, int argument, int item) {
      const auto& value = values[index++];
      if (value && !value->recipe && !(quiet_ && value->latent)) store_.depend_on(value, tensor);
      const int parent = value ? recipe_->reads(value) : -1;
      call.slots.push_back({argument, item, parent, Layout(tensor), tensor.device()});
      if (value) recipe_->read += std::min<int64_t>(tensor.nbytes(), value->nbytes);
      c10::IValue& slot = call.arguments[argument];
      if (item < 0) {
        slot = c10::IValue();
        return;
      }
      if (std::exchange(copied, argument) != argument) slot = slot.toList().copy();
      slot.toList().set(item, at::Tensor());
    });
    recipe_->depth += op_.product ? 100 : 1;
    recipe_->quiet_depth = quiet_ ? recipe_->quiet_depth + 1 : 0;
  }

  static bool is_autocasting() {
    const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
    return !excluded.isSupersetOf(c10::autocast_dispatch_keyset);
  }

  int64_t flops(const Layout& result) const {
    const auto& slots = recipe_->call->slots;
    const auto& left = slots[slots.size() > 1 ? slots.size() - 2 : 0].layout->size;
    switch (op_.product) {
      case Operator::kMatmul:
        return 2 * result->numel() * left.back();
      case Operator::kSummedMatmul:
        return 2 * result->numel() * left.back() * left.front();
      case Operator::kConvolution: {
        const bool transposed = recipe_->call->arguments[6].toBool();
        const auto filter = c10::IntArrayRef(slots[1].layout->size).slice(1);
        return 2 * (transposed ? slots[0].layout : result)->numel() *
               c10::multiply_integers(filter);
      }
      default: {
        const auto &query = slots[0].layout->size, &key = slots[1].layout->size;
        const int64_t rows = c10::multiply_integers(query.begin(), query.end() - 1);
        return 2 * rows * key[key.size() - 2] * (query.back() + slots[2].layout->size.back());
      }
    }
  }

  void enter_results(c10::ArrayRef<c10::IValue> results, bool anchored) {
    each_tensor(results, [&](const at::Tensor& tensor, int place, int item) {
      if (!is_plain(tensor) || store_.find(storage_of(tensor))) return;
      if (!recipe_ && parameter_of(tensor)) return;  // an input came back
      const int position = item < 0 ? place : item;
      auto value = store_.begin(storage_of(tensor), Layout(tensor));
      value->producer = op_.name, value->version = version_of(tensor);
      const bool dense = value->nbytes > 0 && value->nbytes == int64_t(tensor.nbytes());
      if (dense && recipe_ && !(position && op_.first_output_only) &&
          (item < 0 || results.size() == 1)) {
        if (recipe_->made.empty() && op_.product) recipe_->flops = flops(value->layout);
        recipe_->written += value->nbytes;
        recipe_->makes(value, position);
        store_.journal->note(reinterpret_cast<uintptr_t>(&op_), recipe_->flops);
        value->anchored = anchored;
      } else {
        value->opaque = store_.records;
        if (eager_ && quiet_ && op_.replayable) value->cause = py::str("torch.no_grad()");
        if (!dense) return;
      }
      const bool two_valued = source_ && source_->mask && op_.keeps_two_values &&
                              source_layout_->dtype == source_->layout->dtype;
      if ((tensor.scalar_type() == at::kBool && op_.replayable) || two_valued) {
        value->mask = eager_ && !tensor.is_complex();
      }
      if (source_) value->named()->copies(source_->named(), source_layout_);
    });
  }

  Store& store_;
  const Operator& op_;
  const c10::OperatorHandle& handle_;
  torch::jit::Stack& stack_;
  c10::ArrayRef<c10::IValue> arguments_;
  // Forward gradients are off inside Function.forward, where a kernel may write through a pointer.
  const bool eager_, quiet_;
  Ptr<Value> source_;
  Layout source_layout_;
  Ptr<Recipe> recipe_;
};

inline void run_under_mode(Store& store, const c10::OperatorHandle& handle, DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  python->push_mode(store.mode);
  auto pop = c10::make_scope_exit([] {
    py::error_scope pending;
    Py_XDECREF(PyObject_CallOneArg(python->pop_mode.ptr(), Py_None));
  });
  py::gil_scoped_release unlocked;
  handle.redispatchBoxed(keys | c10::python_ks, stack);
}

inline bool is_tracing() {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  return TorchDispatchModeTLS::any_modes_set() &&
         (TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL));
}

inline void watch(Store& store, const c10::OperatorHandle& handle, DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  Locked locked(store.lock);
  auto hand_on = [&] {
    py::gil_scoped_release unlocked;
    handle.redispatchBoxed(keys, stack);
  };
  if (store.busy || !store.open) return hand_on();
  const Operator* op = describe(handle);
  if (op && store.is_quiet() && op->quick_if_untrusted) return hand_on();
  bool plain = true;
  each_tensor(
      torch::jit::last(*stack, handle.schema().arguments().size()),
      [&](const at::Tensor& tensor, int, int) { plain &= within(tensor.key_set(), kPlain); });
  // A mode of the user's is no obstacle, but a transform is.
  constexpr auto harmless = kPlain | DispatchKeySet(DispatchKey::BackendSelect) | c10::python_ks;
  if (op && plain && within(keys, harmless)) {
    Watched call(store, *op, handle, *stack);
    if (call.is_quick() && (!store.dial || (store.sweep(false), call.is_expected()))) {
      store.tick();
      return call.run(keys);
    }
  }
  run_under_mode(store, handle, keys, stack);
}

// `weight.detach()` has no base to show that it is a parameter, so note that beforehand.
inline void watch_detach(Store& store, const c10::OperatorHandle& handle, DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const at::Tensor& tensor = stack->back().toTensor();
  if (is_plain(tensor) && parameter_of(tensor)) {
    Locked locked(store.lock);
    if (store.open && !store.busy) store.identify(tensor);
  }
  py::gil_scoped_release unlocked;
  handle.redispatchBoxed(keys, stack);
}

template <auto watcher, bool known_leaf = false>
void fallback(const c10::OperatorHandle& handle, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kKey);
  Store* store = current_store();
  const DispatchKey backend =
      keys.has(DispatchKey::Dense)
          ? c10::toRuntimePerBackendFunctionalityKey(DispatchKey::Dense, keys.highestBackendKey())
          : DispatchKey::Undefined;
  // Autocast and composite kernels call the dispatcher again, with the key still on.
  const bool unseen = keys.has_backend(c10::BackendComponent::MetaBit) ||
                      c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python);
  if (!store || unseen || is_tracing() ||
      (keys.raw_repr() & c10::autocast_dispatch_keyset.raw_repr()) ||
      (!known_leaf && backend != DispatchKey::Undefined && is_composite(handle, {backend}))) {
    return handle.redispatchBoxed(keys, stack);
  }
  c10::impl::ExcludeDispatchKeyGuard unwatched(kKey);
  py::gil_scoped_acquire gil;
  try {
    watcher(*store, handle, keys, stack);
  } catch (py::error_already_set& error) {
    error.restore();
    python_error raised;
    raised.persist();
    throw std::move(raised);
  }
}

inline void register_key() {
  auto& dispatcher = c10::Dispatcher::singleton();
  TORCH_CHECK(!dispatcher.hasBackendFallbackForDispatchKey(kKey),
              "another library, such as torchdistx, has taken the dispatch key DeferredInit");
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  registrations.push_back(dispatcher.registerFallback(
      kKey, c10::KernelFunction::makeFromBoxedFunction<&fallback<watch>>(), "retape"));
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = is_aten(name) ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || writes(op->schema())) continue;
    const auto& returns = op->schema().returns();
    const bool is_view = (!returns.empty() && returns[0].alias_info()) ||
                         name.name == "aten::_unsafe_view" ||
                         name.name.compare(0, 18, "aten::unsafe_split") == 0;
    if (is_view || is_composite(*op, {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::XPU,
                                      DispatchKey::MPS})) {
      auto kernel = name.name == "aten::detach"
                        ? c10::KernelFunction::makeFromBoxedFunction<&fallback<watch_detach>>()
                        : c10::KernelFunction::makeFallthrough();
      registrations.push_back(
          dispatcher.registerImpl(name, kKey, std::move(kernel), std::nullopt, nullptr, "retape"));
    } else if (!op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      auto kernel = c10::KernelFunction::makeFromBoxedFunction<&fallback<watch, true>>();
      registrations.push_back(
          dispatcher.registerImpl(name, kKey, std::move(kernel), std::nullopt, nullptr, "retape"));
    }
  }
}

}  // namespace retape
