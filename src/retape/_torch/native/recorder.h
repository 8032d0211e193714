// Recording one operator call: how its results can be remade, and what it overwrites.
#pragma once

#include <c10/core/AutogradState.h>

#include "saving.h"

namespace retape {

// Collectives, and kernels on a side stream, use memory at times that the tape cannot know.
inline void keep_near(Store& store, c10::Device device, Arguments tensors) {
  Locked locked(store.lock);
  const auto limiter = limiter_of(store, device);
  each_tensor(tensors, [&](const at::Tensor& tensor, int, int) {
    if (!limiter || !is_plain(tensor) || tensor.device() != device) return;
    if (is_large(storage_of(tensor))) limiter->pager.track(storage_of(tensor))->fixed = true;
  });
}

// Runs a call within the limit of its device, and again if an accelerator runs out of memory. A
// call that writes may have done so by then, and is not repeated.
template <class Body>
void run_operator(Store& store, const Operator& op, c10::Device device, torch::jit::Stack& stack,
                  Body body) {
  if (device.is_cpu() ? !store.has_peak : !is_limited(store)) return body();
  const size_t first = stack.size() - op.schema.arguments().size();
  auto top = [&] { return Arguments(stack).slice(first); };
  const bool on_side_stream = !store.streams.is_current(device);
  const bool escapes = on_side_stream || op.special == Operator::Special::kCollective ||
                       op.special == Operator::Special::kRecordStream;
  Demand demand{op.is_aten ? Demand::kOperator : Demand::kForeignOperator, op.name};
  each_tensor(top(), [&](const at::Tensor& tensor, int argument, int) {
    if (!is_plain(tensor) || (op.shape_only && !argument) || !is_large(storage_of(tensor))) return;
    demand.uses(storage_of(tensor), op.may_write(argument));
  });
  if (escapes) keep_near(store, device, top());
  // A side stream reads a far storage where it is, since it would not wait for a copy.
  if (on_side_stream) demand.inputs.clear();

  // Running statistics are small, so once memory has been short they are copied for a retry.
  const bool restores = store.has_evicted && op.writes.empty() && !op.statistics.empty();
  const bool repeatable = !device.is_cpu() && op.is_aten && (op.only_reads() || restores);
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> statistics;
  const torch::jit::Stack arguments = repeatable ? top().vec() : torch::jit::Stack();
  at::Generator generator, before;
  if (repeatable && op.draws(arguments)) {
    generator = generator_of(op, arguments, device);
    before = copy_of(generator);
  }
  auto reset = [&] {
    if (!repeatable) return false;
    stack.resize(first);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    if (generator.defined()) assign(generator, before);
    for (const auto& [tensor, copy] : std::exchange(statistics, {})) tensor.copy_(copy);
    return true;
  };
  auto run = [&] {
    for (int place :
         repeatable&& op.updates_statistics(arguments) ? op.statistics : std::vector<int>()) {
      if (!arguments[place].isTensor() || !arguments[place].toTensor().defined()) continue;
      const at::Tensor data = arguments[place].toTensor().variable_data();
      statistics.emplace_back(data, data.clone());
    }
    body();
    if (escapes) keep_near(store, device, top());
    Results results;
    each_tensor(top(), [&](const at::Tensor& tensor, int, int) {
      if (is_plain(tensor) && is_large(storage_of(tensor))) results.push_back(storage_of(tensor));
    });
    return results;
  };
  if (!device.is_cpu()) demand.estimate = estimate_results(op, top());
  run_within_limit(store, device, demand, run, reset);
}

inline bool has_other_threads() {
  const bool has_states =
      PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get()));
  return has_states && python->thread_count().cast<int>() > 1;
}

// Whether a replay may put the default generator of `device` back for a while. Threads often draw
// on the CPU. On an accelerator few do, and a step shows that; a budget cannot wait for the proof.
inline bool can_rewind(const Store& store, c10::Device device) {
  if (!has_other_threads()) return true;
  const bool needs_it = store.budget != std::numeric_limits<double>::infinity();
  return !device.is_cpu() && (needs_it ? !store.drawing.is_shared() : store.drawing.is_likely());
}

inline bool can_rewind(const Store& store, const Ambient& ambient) {
  const auto devices = ambient.drawn_on();
  return std::all_of(devices.begin(), devices.end(),
                     [&](auto on) { return can_rewind(store, on); });
}

class Recording {
 public:
  Recording(Store& store, const Operator& op, const c10::OperatorHandle& handle,
            torch::jit::Stack& stack)
      : store_(store),
        op_(op),
        handle_(handle),
        stack_(stack),
        first_(stack.size() - op.schema.arguments().size()),
        device_(device_of(op, arguments())),
        enclosing_(in_progress),
        progress_{&store},
        in_forward_(!store.in_plain_backward()),
        // Forward gradients are off inside Function.forward, where a kernel may write unseen.
        trusted_(in_forward_ && c10::AutogradState::get_tls_state().get_fw_grad_mode()),
        no_grad_(!c10::GradMode::is_enabled()) {}

  // The store is not locked while the kernel runs, since that may run autograd on another thread.
  void run(DispatchKeySet keys) {
    Setting<RunningCall> running(running_call, {in_forward_ ? "forward" : "backward", op_.name});
    {
      Locked locked(store_.lock);
      before();
    }
    try {
      Setting<OperatorInProgress*> saves_wait(in_progress, &progress_);
      run_operator(store_, op_, device_, stack_, [&] { call(keys); });
    } catch (...) {
      py::error_scope pending;
      Locked locked(store_.lock);
      bind_saves();
      throw;
    }
    Locked locked(store_.lock);
    after();
  }

 private:
  using Special = Operator::Special;
  // Without gradients, longer chains would keep a frozen model's whole history alive.
  static constexpr int64_t kLongestNoGradChain = 32;

  struct Write {
    at::Tensor tensor;
    Ptr<Value> old;
    Layout layout;
  };

  // Before the call these are its arguments, and after it its results.
  Arguments arguments() const { return Arguments(stack_).slice(first_); }

  void before() {
    if (in_forward_) store_.before_call();
    if (const auto limiter = find_limiter(store_, at::kCPU)) limiter->measure();
    on_side_stream_ = op_.special == Special::kRecordStream || !store_.streams.is_current(device_);
    if (on_side_stream_) fix_arguments();
    if (op_.special == Special::kGatherParameters) return note_gathered();
    if (op_.special == Special::kReshape) {
      reshaped_ = known(arguments()[0]);
      if (reshaped_) kept_ = {arguments()[0]};
      return;
    }
    if (!op_.only_reads()) find_writes();
    if (store_.region) note_side_effects(*store_.region);
    find_source();
    find_unread();
    const bool anchored = source_ && source_->rule.anchor != Anchor::kNone;
    if (trusted_ && !on_side_stream_ && (store_.options.records || anchored)) record();
    if (store_.options.undoes && !writes_.empty()) prepare_update();
    if (store_.options.undoes && op_.updates && writes_.empty()) kept_ = arguments().vec();
    for (const Write& write : writes_) {
      if (is_undone(write.old) || !is_needed_as_it_is(*write.old)) continue;
      before_write(store_, write.old);
      if (!write.old->is_read()) recipe_ = nullptr;  // what it reads was given up, not copied
    }
    // Autograd may clone what an in-place operator overwrites, and that clone is worth a recipe.
    if (op_.is_aten && trusted_ && !no_grad_ && !writes_.empty()) {
      each_tensor(arguments(), [&](auto& tensor, int, int) { nests_ |= tensor.requires_grad(); });
    }
  }

  void call(DispatchKeySet keys) {
    for (const auto& handle : std::exchange(progress_.saves, {})) handle->tensor = py::object();
    if (op_.is_aten && op_.draws(arguments()) && (recipe_ || !device_.is_cpu())) return draw(keys);
    if (recipe_ && !op_.is_aten) call_->ambient = std::make_unique<Ambient>(std::vector{device_});
    redispatch(handle_, keys, stack_);
    if (!recipe_ || op_.is_aten) return;
    call_->ambient->finish(store_.tables);
    if (!can_rewind(store_, *call_->ambient)) recipe_ = nullptr;
  }

  void redispatch(const c10::OperatorHandle& handle, DispatchKeySet keys,
                  torch::jit::Stack& stack) {
    auto local = c10::impl::tls_local_dispatch_key_set();
    if (nests_) local.excluded_ = local.excluded_.remove(kKey);
    c10::impl::ForceDispatchKeyGuard guard(local);
    py::gil_scoped_release unlocked;
    // The keys of a call are those that its own overload does not fall through.
    handle == handle_ ? handle.redispatchBoxed(keys, &stack) : handle.callBoxed(stack);
  }

  void draw(DispatchKeySet keys) {
    const at::Generator generator = generator_of(op_, arguments(), device_);
    const bool is_default = !device_.is_cpu() && generator == default_generator(device_);
    if (is_default) store_.drawing.before_draw(generator);
    auto note = c10::make_scope_exit([&] {
      if (is_default) store_.drawing.after_draw(generator);
    });
    if (!recipe_) return redispatch(handle_, keys, stack_);
    const at::Generator before = copy_of(generator);
    if (op_.with_generator && has_other_threads()) {
      // Another thread could draw before the operator does. From a copy, none can.
      const at::Generator own = copy_of(before);
      torch::jit::Stack stack = with_generator(op_, arguments(), own);
      nests_ = false;
      redispatch(*op_.with_generator, keys, stack);
      if (!in_same_state(generator, before)) {
        recipe_ = nullptr;
        return redispatch(handle_, keys, stack_);
      }
      assign(generator, own);
      stack_.resize(first_);
      std::move(stack.begin(), stack.end(), std::back_inserter(stack_));
    } else {
      redispatch(handle_, keys, stack_);
    }
    call_->draw = std::make_unique<GeneratorState>(before, store_.tables);
  }

  void after() {
    if (reshaped_) reshaped_->check.version = version_of(kept_[0].toTensor());
    for (const Write& write : writes_) enter_write(write);
    for (const auto& state : undone_) {
      auto saves = state->saves.lock();
      if (saves) saves->weaken(true);
      if (saves && !state->is_linked()) saves->frozen = true;
    }
    const bool makes_tensors = op_.writes.empty() && op_.special != Special::kReshape;
    if (makes_tensors && op_.special != Special::kEarlyGradients) enter_results();
    bind_saves();
    if (store_.options.finds_consumers && trusted_ && !no_grad_) {
      store_.listener.node_made(as_python(arguments(), true));
    }
    // An update that copies has left the old state as it was, so it is looked at afterwards.
    if (!kept_.empty() && !reshaped_) {
      undone_ =
          store_.listener.prepare_update(op_.described, as_python(Arguments(kept_)), py::list());
    }
    if (!undone_.empty()) {
      store_.listener.finish_update(arguments().empty() ? py::none() : as_python(arguments()[0]));
    }
  }

  Ptr<Value> known(const c10::IValue& argument) const {
    if (!argument.isTensor() || !is_plain(argument.toTensor())) return nullptr;
    const at::Tensor& tensor = argument.toTensor();
    return store_.find(storage_of(tensor)) ? store_.identify(tensor) : nullptr;
  }

  // A copy, a checksum or an early free on the main stream would race with the side stream.
  void fix_arguments() {
    store_.listener.side_stream_used();
    each_tensor(arguments(), [&](const at::Tensor& tensor, int, int) {
      if (!is_plain(tensor)) return;
      auto value = store_.identify(tensor);
      value->rule.fixed = true;
      value->mark_changed();
    });
  }

  // FSDP refills these storages with the same weights each time that it needs them.
  void note_gathered() {
    store_.sharded = true;
    each_tensor(arguments().slice(op_.writes[0], 1), [&](const at::Tensor& tensor, int, int) {
      if (!is_plain(tensor)) return;
      auto value = store_.identify(tensor);
      store_.make_parameter(value, Owner::kGathered);
      value->contents = Contents::kOrdinary;
    });
  }

  void find_writes() {
    auto add = [&](const at::Tensor& tensor, int, int) {
      if (!is_plain(tensor)) return;
      auto value = store_.identify(tensor);
      if (value->owner == Owner::kGathered) return;
      auto same = [&](const Write& write) { return write.old == value; };
      if (auto twice = std::find_if(writes_.begin(), writes_.end(), same); twice != writes_.end()) {
        twice->layout = Layout::bytes(value->nbytes);
        return;
      }
      writes_.push_back({tensor, value, Layout(tensor)});
      progress_.written.push_back(value.get());
    };
    for (int place : op_.writes) each_tensor(arguments().slice(place, 1), add);
    if (!op_.updates_statistics(arguments())) return;
    for (int place : op_.statistics) each_tensor(arguments().slice(place, 1), add);
  }

  void note_side_effects(Region& region) const {
    if (op_.special == Special::kCollective) {
      region.obstacle = "runs a collective";
    } else if (op_.generator >= 0 && !arguments()[op_.generator].isNone()) {
      region.obstacle = "draws from a generator of its own";
    }
    for (const Write& write : writes_) {
      const bool older = write.old->owner != Owner::kBlock || write.old->id < region.first_id;
      if (older && !region.takes(storage_of(write.tensor))) {
        region.foreign.push_back(write.tensor.storage().getWeakStorageImpl());
      }
    }
  }

  // Find the one tensor that the result is a cast, scaled, padded or repeated copy of.
  void find_source() {
    using Copies = Operator::Copies;
    if (op_.copies == Copies::kNever) return;
    const c10::IValue* first = &arguments()[0];
    if (op_.copies == Copies::kIfAllTheSame) {
      const auto pieces = first->toListRef();
      auto same = [&](auto& piece) { return piece.toTensor().is_same(pieces[0].toTensor()); };
      if (pieces.empty() || !std::all_of(pieces.begin(), pieces.end(), same)) return;
      first = &pieces[0];
    } else if (op_.copies == Copies::kIfByANumber) {
      if (arguments()[1].isTensor() && arguments()[1].toTensor().dim()) return;
    }
    source_ = known(*first);
    if (source_) source_layout_ = Layout(first->toTensor());
  }

  // Find a tensor that the coming node saves only for its shape.
  void find_unread() {
    if (op_.special == Special::kIndexCopy) {
      unread_ = arguments()[3].toTensor();
    } else if (op_.product == Operator::Product::kConvolution) {
      if (!arguments()[1].toTensor().requires_grad()) unread_ = arguments()[0].toTensor();
    }
  }

  // Whether a recipe made without gradients may read `value`, and keep little alive by that.
  static bool is_near(const Value& value) {
    const auto& recipe = value.recipe;
    return recipe ? recipe->no_grad_depth < kLongestNoGradChain : value.owner != Owner::kBlock;
  }

  bool is_about_to_be_written(Value* value) const {
    if (!enclosing_) return false;
    const auto& written = enclosing_->written;
    return std::find(written.begin(), written.end(), value) != written.end();
  }

  void record() {
    if (op_.repeatable == Operator::Repeatable::kNever) return;
    if (op_.is_aten && op_.draws(arguments())) {
      // A mask is far quicker to unpack from bits than to sample again.
      if (device_.is_cpu() && (op_.special == Special::kBernoulli || !op_.with_generator)) return;
      if (!op_.with_generator && !can_rewind(store_, device_)) return;
    }
    const Write* target = op_.writes.empty() || writes_.empty() ? nullptr : &writes_[0];
    if (!op_.writes.empty() && !target) return;
    if (op_.special == Special::kRecurrence && no_grad_) return;
    // Repeating the write would take a copy of what it replaced.
    if (target && !target->old->recipe && (no_grad_ || !target->old->is_read())) return;
    const bool filled =
        target && fills(op_, arguments()) && target->layout->covers(target->old->nbytes);
    const bool initialises = filled && target->old->contents == Contents::kUninitialised;
    if (!initialises && !is_repeatable(op_, arguments(), device_)) return;

    c10::SmallVector<Ptr<Value>, 4> values;
    bool possible = true;
    each_tensor(arguments(), [&](const at::Tensor& tensor, int argument, int) {
      possible &= is_plain(tensor);
      const bool is_read = possible && !is_statistic(argument) && !(op_.shape_only && !argument);
      auto value = is_read ? store_.identify(tensor) : nullptr;
      if (value) {
        const bool is_filled = initialises && !argument;
        possible &= value->contents != Contents::kUninitialised || is_filled;
        possible &= !no_grad_ || is_near(*value);
        possible &= value->recipe || !is_about_to_be_written(value.get());
      }
      values.push_back(std::move(value));
    });
    auto has_state = [](const c10::IValue& argument) { return argument.isObject(); };
    if (!possible || copies_to_host()) return;
    if (!op_.is_aten && std::any_of(arguments().begin(), arguments().end(), has_state)) return;
    if (!op_.is_aten && store_.options.describes_saves && store_.listener.is_excluded(op_.name)) {
      return;
    }
    make_recipe(values);
    if (target) recipe_->overwrites = target->old.get();
  }

  // Such a copy may still be under way when a replay returns, and waiting for it would stall.
  bool copies_to_host() const {
    if (device_.is_cpu()) return false;
    if (!writes_.empty()) return writes_[0].tensor.is_cpu();
    const bool given = op_.device >= 0 && arguments()[op_.device].isDevice();
    return given && arguments()[op_.device].toDevice().is_cpu();
  }

  bool is_statistic(int argument) const {
    const auto& places = op_.statistics;
    return std::find(places.begin(), places.end(), argument) != places.end();
  }

  // `values` has one entry for each tensor among the arguments, empty if it is not read as a value.
  void make_recipe(c10::ArrayRef<Ptr<Value>> values) {
    recipe_ = make<Recipe>(store_.ledger, op_.name);
    recipe_->computation = call_ = make<OperatorCall>(op_, handle_, arguments());
    // "cuda" may mean another card when it is replayed.
    if (op_.device >= 0 && arguments()[op_.device].isDevice())
      call_->arguments[op_.device] = device_;
    int index = 0, copied = -1;
    each_tensor(arguments(), [&](const at::Tensor& tensor, int argument, int item) {
      const auto& value = values[index++];
      at::Tensor kept;
      if (!is_statistic(argument)) {
        if (value && !value->recipe) store_.depend_on(value, tensor);
        const Layout layout(tensor);
        const int parent = value ? recipe_->reads(value, layout) : -1;
        call_->slots.push_back({argument, item, parent, layout, tensor.device()});
        // A broadcast input is read from the cache.
        if (value) recipe_->read += std::min<int64_t>(tensor.nbytes(), value->nbytes);
      } else if (!op_.updates_statistics(arguments())) {
        // In training the result depends on the batch alone. A later call in training updates
        // these, and raises no version.
        Working working(store_);
        kept = tensor.detach().clone();
      }
      OperatorCall::put(call_->arguments, argument, item, std::move(kept), copied);
    });
    recipe_->depth += op_.product == Operator::Product::kNone ? 1 : 100;
    recipe_->no_grad_depth = no_grad_ ? recipe_->no_grad_depth + 1 : 0;
  }

  void recipe_makes(const Ptr<Value>& value, int position, const Layout& layout) {
    if (recipe_->made.empty()) recipe_->flops = call_->flops(layout);
    recipe_->written += layout->nbytes();
    recipe_->makes(value, position);
    store_.ledger->note(reinterpret_cast<uintptr_t>(&op_), recipe_->flops);
  }

  bool is_two_valued() const {
    if (!source_) return op_.special == Special::kBernoulli;
    return source_->is_mask() && op_.keeps_two_values &&
           source_layout_->dtype == source_->layout->dtype;
  }

  bool is_undone(const Ptr<Value>& value) const {
    return std::find(undone_.begin(), undone_.end(), value) != undone_.end();
  }

  void enter_write(const Write& write) {
    const auto& [tensor, old, view] = write;
    // Forward-mode formulas read the result before this, and have found it written.
    auto current = store_.find(storage_of(tensor));
    if (current && current != old && current->id > old->id) return;
    const bool was_saved = old->is_saved() || old->weight_saved_in == store_.ledger->first_id;
    const bool is_meant = is_undone(old) || old->is_inverted() || op_.writes.empty();
    if (was_saved && !is_meant && in_forward_ && !store_.overwritten_save) {
      store_.overwritten_save = py::make_tuple(op_.name, or_none(running_module(store_)));
    }
    const bool resizes = op_.special == Special::kResize;
    const bool grown = int64_t(tensor.storage().nbytes()) != old->nbytes;  // `out=` may do that too
    const Layout layout = resizes || grown ? Layout(tensor) : old->layout;
    auto value = store_.succeed(old, tensor.storage(), layout, is_undone(old));
    const bool recorded = recipe_ && recipe_->overwrites == old.get();
    value->check.version = std::max(old->check.version, version_of(tensor));
    value->rule.fixed |= on_side_stream_;
    value->label.producer = op_.name;
    value->label.unrecorded = store_.options.records && !recorded;
    if (value->label.unrecorded && op_.repeatable != Operator::Repeatable::kNever) {
      const bool inherits = !old->label.cause && old->label.unrecorded;
      value->label.cause = inherits ? old->label.producer : old->label.cause;
    }
    const bool whole = !resizes && (grown ? layout : view)->covers(value->nbytes);
    if ((old->contents == Contents::kUninitialised || grown) && !whole) {
      value->contents = Contents::kUninitialised;
    } else if (whole && is_two_valued() && view->dtype == layout->dtype) {
      value->contents = Contents::kMask;
    }
    if (recorded) recipe_makes(value, 0, view);
  }

  void enter_results() {
    const Arguments results = arguments();
    Values made;
    each_tensor(results, [&](const at::Tensor& tensor, int place, int item) {
      if (!is_plain(tensor) || store_.find(storage_of(tensor))) return;
      if (!recipe_ && parameter_of(tensor)) return;  // an input came back
      const int position = item < 0 ? place : item;
      auto value = store_.begin(storage_of(tensor), Layout(tensor));
      value->label.producer = op_.name;
      value->check.version = version_of(tensor);
      value->rule.fixed = on_side_stream_;
      const bool dense = value->nbytes > 0 && value->nbytes == int64_t(tensor.nbytes());
      const bool addressable = item < 0 || results.size() == 1;
      if (dense && recipe_ && addressable && position < op_.usable_results) {
        recipe_makes(value, position, value->layout);
        if (source_ && source_->rule.anchor != Anchor::kNone) value->rule.anchor = Anchor::kCopy;
        if (op_.special == Special::kBatchNorm) made.push_back(value);
        if (position == op_.workspace) value->contents = Contents::kWorkspace;
      } else {
        value->label.unrecorded = store_.options.records;
        const bool replayable = op_.repeatable != Operator::Repeatable::kNever;
        if (trusted_ && no_grad_ && replayable) value->label.cause = py::str("torch.no_grad()");
      }
      if (dense) note_contents(value, tensor);
    });
    if (!made.empty()) shorten_batch_norm(made);
  }

  void note_contents(const Ptr<Value>& value, const at::Tensor& tensor) const {
    // Inside a Function, a kernel fills what is empty, and may overwrite a mask.
    const bool is_bool =
        tensor.scalar_type() == at::kBool && op_.repeatable != Operator::Repeatable::kNever;
    if (op_.special == Special::kEmpty) {
      if (trusted_) value->contents = Contents::kUninitialised;
    } else if (trusted_ && (is_bool || is_two_valued()) && !tensor.is_complex()) {
      value->contents = Contents::kMask;
    }
    if (source_) value->names()->copies(source_->names(), source_layout_);
  }

  // Give the output of batch norm in training a quicker recipe, where that is exact.
  void shorten_batch_norm(const Values& results) const {
    const auto& slots = call_->slots;
    if (results.size() != 3 || slots.size() != 3 || !device_.is_cpu() || no_grad_) return;
    if (!call_->arguments[op_.training].toBool()) return;
    const at::Tensor& output = arguments()[0].toTensor();
    const bool dense =
        output.is_contiguous() || output.is_contiguous(at::MemoryFormat::ChannelsLast);
    if (!dense || !output.strides().equals(slots[0].layout->stride)) return;
    for (size_t i = 0; i < 3; ++i) {
      if (slots[i].layout->dtype != at::kFloat || (i && slots[i].layout->stride[0] != 1)) return;
    }
    auto recipe = make<Recipe>(store_.ledger, op_.name);
    auto computation = std::make_shared<Normalization>();
    auto reads = [&](const Ptr<Value>& value, const Layout& layout) {
      computation->views.emplace_back(recipe->reads(value, layout), layout);
    };
    for (const auto& slot : slots) reads(recipe_->parents[slot.parent], slot.layout);
    for (int i : {1, 2}) reads(results[i], results[i]->layout);
    recipe->computation = computation;
    recipe->read = recipe->written = results[0]->nbytes;
    ++recipe->depth;
    recipe->makes(results[0], 0);
  }

  void bind_saves() {
    Setting<OperatorInProgress*> for_its_module(in_progress, &progress_);
    for (const auto& handle : std::exchange(progress_.saves, {})) {
      const py::object object = std::move(handle->tensor);
      if (handle.use_count() == 1) continue;
      bind_save(store_, handle, object, is_newest(*handle, object));
      announce(store_, handle);
      const bool for_hooks = handle->notes && !handle->notes.attr("hooks").is_none();
      if (handle->saves && !for_hooks && unwrap(object).is_same(unread_) &&
          unread_.requires_grad()) {
        handle->record->unread = true;
        handle->hand_over({});
      }
    }
  }

  static py::object as_python(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) return wrap(value.toTensor());
    if (value.isInt()) return py::int_(value.toInt());
    if (value.isList()) return as_python(value.toListRef());
    return py::none();
  }

  // Tensors, integers and lists of them. Nothing in Python looks at the rest.
  static py::list as_python(Arguments values, bool only_tensors = false) {
    py::list list;
    if (only_tensors) {
      each_tensor(values, [&](const at::Tensor& tensor, int, int) { list.append(wrap(tensor)); });
    } else {
      for (const auto& value : values) list.append(as_python(value));
    }
    return list;
  }

  void prepare_update() {
    py::list written;
    for (const Write& write : writes_) {
      written.append(py::make_tuple(write.old, write.layout->to_python()));
    }
    undone_ = store_.listener.prepare_update(op_.described, as_python(arguments()), written);
  }

  Store& store_;
  const Operator& op_;
  const c10::OperatorHandle& handle_;
  torch::jit::Stack& stack_;
  const size_t first_;
  const c10::Device device_;
  OperatorInProgress* const enclosing_;
  OperatorInProgress progress_;
  const bool in_forward_, trusted_, no_grad_;
  bool on_side_stream_ = false;
  bool nests_ = false;  // the recorder stays on for what autograd calls around the kernel

  c10::SmallVector<Write, 1> writes_;
  Values undone_;           // the states of buffers that an inverse will bring back
  torch::jit::Stack kept_;  // arguments that are needed after the call
  Ptr<Value> source_, reshaped_;
  Layout source_layout_;
  at::Tensor unread_;
  Ptr<Recipe> recipe_;
  Ptr<OperatorCall> call_;
};

}  // namespace retape
