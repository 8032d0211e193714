// Deciding whether an operator call can be run again, and making its recipe.
//
// A call gets a recipe only if every input that it reads is a value with defined contents, and if
// each generator that it draws from can be put back without another thread noticing. A call without
// a recipe is always safe: its results are roots, and are stored.
#pragma once

#include "saving.h"

namespace retape {

inline bool has_other_threads() {
  PyThreadState* first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  return PyThreadState_Next(first) && python->thread_count().cast<int>() > 1;
}

// Whether a replay may put the default generator of `device` back for a while. Threads often draw
// on the CPU. On an accelerator few do, and a step shows that; a budget cannot wait for the proof.
inline bool can_rewind(const Store& store, c10::Device device) {
  if (!has_other_threads()) return true;
  if (device.is_cpu()) return false;
  return store.has_budget() ? !store.generators.is_shared() : store.generators.is_known_private();
}

inline bool can_rewind(const Store& store, const Ambient& ambient) {
  auto is_safe = [&](const GeneratorState& state) { return can_rewind(store, state.device()); };
  return std::all_of(ambient.states().begin(), ambient.states().end(), is_safe);
}

// An operator call that has reached the recorder's dispatch key.
struct DispatchedCall {
  Store& store;
  const Operator& op;
  const c10::OperatorHandle& handle;
  const DispatchKeySet keys;
  torch::jit::Stack& stack;
  const c10::Device device;
  const size_t first = stack.size() - op.schema.arguments().size();
  const bool no_grad = !c10::GradMode::is_enabled();
  bool records_inner_calls = false;  // those that autograd makes around the kernel

  // Before the kernel has run these are its arguments, and afterwards its results.
  Arguments arguments() const { return Arguments(stack).slice(first); }

  void redispatch() const {
    auto local = c10::impl::tls_local_dispatch_key_set();
    if (records_inner_calls) local.excluded_ = local.excluded_.remove(kRecorderKey);
    c10::impl::ForceDispatchKeyGuard guard(local);
    py::gil_scoped_release unlocked;
    handle.redispatchBoxed(keys, &stack);
  }
};

// A storage that a call is about to write.
struct Write {
  at::Tensor tensor;
  Ptr<Value> old;
  Layout layout;  // of the elements that may change
};

class RecipeBuilder {
 public:
  explicit RecipeBuilder(DispatchedCall& call) : call_(call), store_(call.store), op_(call.op) {}

  bool has_recipe() const { return bool(recipe_); }
  bool overwrites(const Value& value) const { return recipe_ && recipe_->overwrites == &value; }
  void abandon() { recipe_ = nullptr; }

  // Make a recipe before the kernel runs, if the call can have one.
  void try_build(c10::ArrayRef<Write> writes) {
    if (!op_.may_repeat() || !can_draw_again()) return;
    if (op_.special == Special::kRecurrence && call_.no_grad) return;
    bool initialises = false;
    if (!op_.writes.empty()) {
      if (writes.empty()) return;
      Value& old = *writes[0].old;
      // Repeating the write would take a copy of what it replaced.
      if (!old.recipe && (call_.no_grad || !old.is_read())) return;
      const bool is_filled = fills(op_, arguments()) && writes[0].layout->covers(old.nbytes);
      initialises = is_filled && old.contents == Contents::kUninitialised;
    }
    if (!initialises && !is_repeatable(op_, arguments(), call_.device)) return;
    Inputs inputs;
    if (!find_inputs(inputs, initialises) || copies_to_host(writes)) return;
    if (!op_.is_aten && is_barred_custom_operator()) return;
    build(inputs);
    if (!op_.writes.empty()) recipe_->overwrites = writes[0].old.get();
  }

  // Run the kernel, and keep the state of each generator that it draws from.
  void run_kernel() {
    if (op_.is_aten) return op_.draws(arguments()) ? run_random_kernel() : call_.redispatch();
    if (!recipe_) return call_.redispatch();
    computation_->ambient = std::make_unique<Ambient>(std::vector{call_.device});
    call_.redispatch();
    computation_->ambient->finish();
    if (!can_rewind(store_, *computation_->ambient)) abandon();
  }

  void add_result(const Ptr<Value>& value, int position, const Layout& layout) {
    if (recipe_->made.empty()) recipe_->flops = computation_->flops(layout);
    recipe_->bytes_written += layout->nbytes();
    recipe_->add_result(value, position);
    store_.ledger->add_to_fingerprint(reinterpret_cast<uintptr_t>(&op_), recipe_->flops);
  }

  // Give the output of batch norm in training a quicker recipe, where that is exact.
  void shorten_batch_norm() const {
    const auto results = recipe_->results();  // the output, the mean and the inverse deviation
    const auto& slots = computation_->slots;  // the input, the weight and the bias
    if (results.size() != 3 || slots.size() != 3) return;
    if (!call_.device.is_cpu() || call_.no_grad) return;
    if (!computation_->arguments[op_.training].toBool()) return;
    const at::Tensor& output = arguments()[0].toTensor();
    const bool dense =
        output.is_contiguous() || output.is_contiguous(at::MemoryFormat::ChannelsLast);
    if (!dense || !output.strides().equals(slots[0].layout->stride)) return;
    auto is_float = [](auto& slot) { return slot.layout->dtype == at::kFloat; };
    if (!std::all_of(slots.begin(), slots.end(), is_float)) return;
    if (slots[1].layout->stride[0] != 1 || slots[2].layout->stride[0] != 1) return;

    auto recipe = make_pooled<Recipe>(store_.ledger, op_.name);
    auto normalization = std::make_shared<Normalization>();
    auto add_input = [&](const Ptr<Value>& value, const Layout& layout) {
      normalization->views.emplace_back(recipe->add_input(value, layout), layout);
    };
    for (const auto& slot : slots) add_input(recipe_->parents[slot.parent], slot.layout);
    for (int i : {1, 2}) add_input(results[i], results[i]->layout);
    recipe->computation = normalization;
    recipe->bytes_read = recipe->bytes_written = results[0]->nbytes;
    ++recipe->depth;
    recipe->add_result(results[0], 0);
  }

 private:
  using Special = Operator::Special;
  // One for each tensor among the arguments. It is empty if the tensor is not read as a value.
  using Inputs = c10::SmallVector<Ptr<Value>, 4>;

  Arguments arguments() const { return call_.arguments(); }

  bool can_draw_again() const {
    if (!op_.is_aten || !op_.draws(arguments())) return true;
    // On the CPU, a mask is far quicker to unpack from bits than to sample again.
    if (call_.device.is_cpu()) return op_.with_generator && op_.special != Special::kBernoulli;
    return op_.with_generator || can_rewind(store_, call_.device);
  }

  // Return false if a recipe may not read one of them.
  bool find_inputs(Inputs& inputs, bool initialises_first) const {
    bool possible = true;
    each_tensor(arguments(), [&](const at::Tensor& tensor, int argument, int) {
      possible &= is_plain(tensor);
      inputs.emplace_back();
      if (!possible || contains(op_.statistics, argument) || !op_.reads_elements(argument)) return;
      inputs.back() = store_.identify(tensor);
      const bool needs_contents = !(initialises_first && argument == 0);
      possible = may_read(*inputs.back(), needs_contents);
    });
    return possible;
  }

  bool may_read(const Value& value, bool needs_contents) const {
    // Without gradients, longer chains would keep a frozen model's whole history alive.
    constexpr int64_t kLongestNoGradChain = 32;
    if (needs_contents && value.contents == Contents::kUninitialised) return false;
    if (value.recipe) return !call_.no_grad || value.recipe->no_grad_depth < kLongestNoGradChain;
    if (call_.no_grad && value.owner == Owner::kBlock) return false;
    // An operator that encloses this call is about to overwrite that root.
    return !operator_in_progress || !contains(operator_in_progress->written, &value);
  }

  // Such a copy may still be under way when a replay returns, and waiting for it would stall.
  bool copies_to_host(c10::ArrayRef<Write> writes) const {
    if (call_.device.is_cpu()) return false;
    if (!writes.empty()) return writes[0].tensor.is_cpu();
    return op_.names_device(arguments()) && arguments()[op_.device].toDevice().is_cpu();
  }

  // An object among the arguments may have state, and a rule may forbid a replay.
  bool is_barred_custom_operator() const {
    auto is_object = [](const c10::IValue& argument) { return argument.isObject(); };
    if (std::any_of(arguments().begin(), arguments().end(), is_object)) return true;
    return store_.options.describes_saves && store_.listener.call<bool>("is_excluded", op_.name);
  }

  void build(const Inputs& inputs) {
    recipe_ = make_pooled<Recipe>(store_.ledger, op_.name);
    computation_ = make_pooled<OperatorCall>(op_, call_.handle, arguments());
    recipe_->computation = computation_;
    // "cuda" may mean another card when it is replayed.
    if (op_.names_device(arguments())) computation_->arguments[op_.device] = call_.device;
    int index = 0, copied = -1;
    each_tensor(arguments(), [&](const at::Tensor& tensor, int argument, int item) {
      const auto& value = inputs[index++];
      at::Tensor kept;
      if (!contains(op_.statistics, argument)) {
        if (value && !value->recipe) store_.depend_on(value, tensor);
        const Layout layout(tensor);
        const int parent = value ? recipe_->add_input(value, layout) : -1;
        computation_->slots.push_back({argument, item, parent, layout, tensor.device()});
        // A broadcast input is read from the cache.
        if (value) recipe_->bytes_read += std::min<int64_t>(tensor.nbytes(), value->nbytes);
      } else if (!op_.updates_statistics(arguments())) {
        // In training the result depends on the batch alone. In evaluation it needs a copy of the
        // statistics, because a later call in training updates them and raises no version.
        Working working(store_);
        kept = tensor.detach().clone();
      }
      OperatorCall::put(computation_->arguments, argument, item, std::move(kept), copied);
    });
    recipe_->depth += op_.product == Operator::Product::kNone ? 1 : 100;
    recipe_->no_grad_depth = call_.no_grad ? recipe_->no_grad_depth + 1 : 0;
  }

  void run_random_kernel() {
    if (!recipe_ && call_.device.is_cpu()) return call_.redispatch();
    const at::Generator generator = generator_of(op_, arguments(), call_.device);
    const bool is_watched = !call_.device.is_cpu() && generator == default_generator(call_.device);
    if (is_watched) store_.generators.before_draw(generator);
    auto after_draw = c10::make_scope_exit([&] {
      if (is_watched) store_.generators.after_draw(generator);
    });
    if (!recipe_) return call_.redispatch();
    const at::Generator before = copy_of(generator);
    computation_->draw = std::make_unique<GeneratorState>(before);
    if (!op_.with_generator || !has_other_threads()) return call_.redispatch();
    if (draw_privately(generator, before)) return;
    abandon();
    call_.redispatch();
  }

  // Another thread could draw from `generator` before the kernel does, so the kernel gets a copy of
  // the state `before`. Return false, having changed no generator, if another thread did draw.
  bool draw_privately(const at::Generator& generator, const at::Generator& before) {
    const at::Generator own = copy_of(before);
    torch::jit::Stack stack = with_generator(op_, arguments(), own);
    call_.records_inner_calls = false;
    {
      py::gil_scoped_release unlocked;
      // The keys of a call are those that its own overload does not fall through.
      if (*op_.with_generator == call_.handle) {
        call_.handle.redispatchBoxed(call_.keys, &stack);
      } else {
        op_.with_generator->callBoxed(stack);
      }
    }
    if (!in_same_state(generator, before)) return false;
    copy_state(generator, own);
    call_.stack.resize(call_.first);
    std::move(stack.begin(), stack.end(), std::back_inserter(call_.stack));
    return true;
  }

  DispatchedCall& call_;
  Store& store_;
  const Operator& op_;
  Ptr<Recipe> recipe_;
  Ptr<OperatorCall> computation_;
};

}  // namespace retape
