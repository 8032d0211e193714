// Recording one operator call: which values it overwrites, which it makes, and what it saves.
//
// Before the kernel runs, each root that it will write is made safe for the recipes that read it.
// Afterwards, each storage that it wrote or made holds a new value. The store is not locked in
// between, since a kernel may run autograd on another thread.
#pragma once

#include <c10/core/AutogradState.h>

#include "operator_limits.h"
#include "recipe_builder.h"

namespace retape {

// Convert tensors, integers and lists of them. The listener looks at no other argument.
inline py::object argument_to_python(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return wrap(value.toTensor());
  if (value.isInt()) return py::int_(value.toInt());
  if (!value.isList()) return py::none();
  py::list items;
  for (const auto& item : value.toListRef()) items.append(argument_to_python(item));
  return items;
}

class Recording {
 public:
  explicit Recording(DispatchedCall call) : call_(call) {}

  void run() {
    ScopedValue<RunningCall> running(running_call,
                                     {in_forward_ ? "forward" : "backward", op_.name});
    {
      Locked locked(store_.lock);
      before_kernel();
    }
    try {
      ScopedValue<OperatorInProgress*> saves_wait(operator_in_progress, &progress_);
      run_operator(store_, op_, call_.device, call_.stack, [&] {
        // Forget the saves of an attempt that ran out of memory.
        for (const auto& handle : std::exchange(progress_.saves, {})) handle->tensor = py::object();
        builder_.run_kernel();
      });
    } catch (...) {
      py::error_scope pending;
      Locked locked(store_.lock);
      bind_saves();
      throw;
    }
    Locked locked(store_.lock);
    after_kernel();
  }

 private:
  using Special = Operator::Special;

  Arguments arguments() const { return call_.arguments(); }
  bool builds_graph() const { return sees_all_writes_ && !call_.no_grad; }
  bool copies_anchor() const { return source_ && source_->rule.anchor != Anchor::kNone; }

  void before_kernel() {
    if (in_forward_) store_.before_call();
    if (const auto limiter = find_limiter(store_, at::kCPU)) limiter->measure();
    on_side_stream_ =
        op_.special == Special::kRecordStream || !store_.streams.is_current(call_.device);
    if (on_side_stream_) fix_arguments();
    if (op_.special == Special::kGatherParameters) return note_gathered();
    if (op_.special == Special::kReshape) {
      reshaped_ = known_value(arguments()[0]);
      if (reshaped_) reshaped_tensor_ = arguments()[0].toTensor();
      return;
    }
    if (!op_.only_reads()) find_writes();
    if (store_.region) note_side_effects(*store_.region);
    find_source();
    find_unread();
    const bool wants_recipe = store_.options.records || copies_anchor();
    if (wants_recipe && sees_all_writes_ && !on_side_stream_) builder_.try_build(writes_);
    if (store_.options.undoes && !writes_.empty()) prepare_update(arguments());
    if (store_.options.undoes && writes_.empty() && op_.updates)
      update_arguments_ = arguments().vec();
    for (const Write& write : writes_) {
      if (contains(undone_, write.old) || !is_needed_root(*write.old)) continue;
      before_write(store_, write.old);
      if (!write.old->is_read()) builder_.abandon();  // what it reads was given up, not copied
    }
    // Autograd may clone what an in-place operator overwrites, and that clone is worth a recipe.
    if (op_.is_aten && builds_graph() && !writes_.empty()) {
      each_tensor(arguments(),
                  [&](auto& tensor) { call_.records_inner_calls |= tensor.requires_grad(); });
    }
  }

  void after_kernel() {
    if (reshaped_) reshaped_->check.version = version_of(reshaped_tensor_);
    for (const Write& write : writes_) enter_write(write);
    for (const auto& state : undone_) {
      const auto saves = state->saves.lock();
      if (!saves) continue;
      saves->weaken_all();
      if (!state->is_linked()) saves->frozen = true;
    }
    const bool makes_tensors = op_.writes.empty() && op_.special != Special::kReshape;
    if (makes_tensors && op_.special != Special::kEarlyGradients) enter_results();
    bind_saves();
    if (store_.options.finds_consumers && builds_graph()) {
      py::list results;
      each_tensor(arguments(), [&](const at::Tensor& tensor) { results.append(tensor); });
      store_.listener.call("node_made", results);
    }
    // An update that copies has left the old state as it was, so it is looked at afterwards.
    if (!update_arguments_.empty()) prepare_update(update_arguments_);
    if (undone_.empty()) return;
    const py::object result = arguments().empty() ? py::none() : argument_to_python(arguments()[0]);
    store_.listener.call("finish_update", result);
  }

  // Return the value that `argument` views, if the store has met its storage before.
  Ptr<Value> known_value(const c10::IValue& argument) const {
    if (!argument.isTensor() || !is_plain(argument.toTensor())) return nullptr;
    const at::Tensor& tensor = argument.toTensor();
    return store_.find(storage_of(tensor)) ? store_.identify(tensor) : nullptr;
  }

  // A copy, a checksum or an early free on the main stream would race with the side stream.
  void fix_arguments() {
    store_.listener.call("side_stream_used");
    each_tensor(arguments(), [&](const at::Tensor& tensor) {
      if (is_plain(tensor)) store_.identify(tensor)->fix();
    });
  }

  // FSDP refills these storages with the same weights each time that it needs them.
  void note_gathered() {
    store_.sharded = true;
    each_tensor(arguments()[op_.writes[0]], [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) return;
      auto value = store_.identify(tensor);
      store_.make_parameter(value, Owner::kGathered);
      value->contents = Contents::kOrdinary;
    });
  }

  void find_writes() {
    auto add = [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) return;
      auto value = store_.identify(tensor);
      if (value->owner == Owner::kGathered) return;
      for (Write& earlier : writes_) {
        if (earlier.old != value) continue;
        earlier.layout = Layout::bytes(value->nbytes);  // no one view covers both writes
        return;
      }
      writes_.push_back({tensor, value, Layout(tensor)});
      progress_.written.push_back(value.get());
    };
    for (int place : op_.writes) each_tensor(arguments()[place], add);
    if (!op_.updates_statistics(arguments())) return;
    for (int place : op_.statistics) each_tensor(arguments()[place], add);
  }

  void note_side_effects(Region& region) const {
    if (op_.special == Special::kCollective) {
      region.obstacle = "runs a collective";
    } else if (op_.names_generator(arguments())) {
      region.obstacle = "draws from a generator of its own";
    }
    for (const Write& write : writes_) {
      const bool is_older = write.old->owner != Owner::kBlock || write.old->id < region.first_id;
      if (is_older && !region.takes(storage_of(write.tensor))) {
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
    source_ = known_value(*first);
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

  // Let Undo() choose the states of buffers that it is going to invert.
  void prepare_update(Arguments given) {
    py::list arguments, written;
    for (const auto& argument : given) arguments.append(argument_to_python(argument));
    for (const Write& write : writes_)
      written.append(py::make_tuple(write.old, write.layout->to_python()));
    undone_ = store_.listener.call<Values>("prepare_update", op_.described, arguments, written);
  }

  // Whether `result`, all of which the call has written, takes at most two values.
  bool makes_mask(const at::Tensor& result) const {
    if (result.is_complex()) return false;  // an element may be too wide to pack
    if (!source_) return op_.special == Special::kBernoulli;
    const bool is_reinterpreted = source_layout_->dtype != source_->layout->dtype;
    return source_->is_mask() && op_.keeps_two_values && !is_reinterpreted;
  }

  // Remember the first write that spoils a save, for the message when backward refuses it.
  void note_overwritten_save(const Ptr<Value>& old) {
    if (!in_forward_ || store_.overwritten_save) return;
    const bool was_saved = old->is_saved() || old->weight_saved_in == store_.ledger->first_id;
    const bool is_harmless = contains(undone_, old) || old->is_inverted() || op_.writes.empty();
    if (!was_saved || is_harmless) return;
    store_.overwritten_save = py::make_tuple(op_.name, or_none(running_module(store_)));
  }

  void enter_write(const Write& write) {
    const auto& [tensor, old, view] = write;
    // Forward-mode formulas read the result before this, and have found it written.
    const auto current = store_.find(storage_of(tensor));
    if (current && current->id > old->id) return;
    note_overwritten_save(old);
    const bool resizes = op_.special == Special::kResize;
    const bool grown = int64_t(tensor.storage().nbytes()) != old->nbytes;  // `out=` may do that too
    const Layout layout = resizes || grown ? Layout(tensor) : old->layout;
    auto value = store_.value_after_write(old, tensor.storage(), layout, contains(undone_, old));
    const bool recorded = builder_.overwrites(*old);
    value->check.version = std::max(old->check.version, version_of(tensor));
    value->rule.fixed |= on_side_stream_;
    value->label.producer = op_.name;
    value->label.unrecorded = store_.options.records && !recorded;
    if (value->label.unrecorded && op_.may_repeat()) {
      const bool inherits = !old->label.cause && old->label.unrecorded;
      value->label.cause = inherits ? old->label.producer : old->label.cause;
    }
    const bool writes_all = !resizes && (grown ? layout : view)->covers(value->nbytes);
    if (!writes_all && (grown || old->contents == Contents::kUninitialised)) {
      value->contents = Contents::kUninitialised;
    } else if (writes_all && makes_mask(tensor) && view->dtype == layout->dtype) {
      value->contents = Contents::kMask;
    }
    if (recorded) builder_.add_result(value, 0, view);
  }

  void enter_results() {
    const Arguments results = arguments();
    each_tensor(results, [&](const at::Tensor& tensor, int place, int item) {
      if (!is_plain(tensor) || store_.find(storage_of(tensor))) return;
      if (!builder_.has_recipe() && parameter_of(tensor)) return;  // an input came back
      auto value = store_.new_value(storage_of(tensor), Layout(tensor));
      value->label.producer = op_.name;
      value->check.version = version_of(tensor);
      value->rule.fixed = on_side_stream_;
      // Bytes that no element covers are not defined, so a replay would not give them again.
      const bool dense = value->nbytes > 0 && value->nbytes == int64_t(tensor.nbytes());
      // One number can locate a result in a list only if that list is all that the call returns.
      const int position = item < 0 ? place : item;
      const bool is_usable = (item < 0 || results.size() == 1) && position < op_.usable_results;
      if (builder_.has_recipe() && dense && is_usable) {
        builder_.add_result(value, position, value->layout);
        if (copies_anchor()) value->rule.anchor = Anchor::kCopy;
        if (position == op_.workspace) value->contents = Contents::kWorkspace;
      } else {
        value->label.unrecorded = store_.options.records;
        const bool lacks_gradients = sees_all_writes_ && call_.no_grad && op_.may_repeat();
        if (lacks_gradients) value->label.cause = py::str("torch.no_grad()");
      }
      if (dense) note_contents(*value, tensor);
    });
    if (op_.special == Special::kBatchNorm && builder_.has_recipe()) builder_.shorten_batch_norm();
  }

  void note_contents(Value& value, const at::Tensor& tensor) const {
    if (source_) value.names()->set_source(source_->names(), source_layout_);
    // Inside a Function, a kernel fills what is empty, and may overwrite a mask.
    if (!sees_all_writes_) return;
    const bool is_bool = tensor.scalar_type() == at::kBool && op_.may_repeat();
    if (op_.special == Special::kEmpty) {
      value.contents = Contents::kUninitialised;
    } else if (is_bool || makes_mask(tensor)) {
      value.contents = Contents::kMask;
    }
  }

  void bind_saves() {
    ScopedValue<OperatorInProgress*> for_its_module(operator_in_progress, &progress_);
    for (const auto& handle : std::exchange(progress_.saves, {})) {
      const py::object object = std::move(handle->tensor);
      if (handle.use_count() == 1) continue;  // autograd has let go of it already
      bind_save(store_, handle, object, is_newest(*handle, object));
      describe_save(store_, handle);
      const bool is_unread = unwrap(object).is_same(unread_) && unread_.requires_grad();
      if (!is_unread || !handle->saves) continue;
      const bool has_hooks = handle->notes && !handle->notes.attr("hooks").is_none();
      if (has_hooks) continue;
      handle->record->unread = true;
      handle->hand_over({});
    }
  }

  DispatchedCall call_;
  Store& store_ = call_.store;
  const Operator& op_ = call_.op;
  RecipeBuilder builder_{call_};
  OperatorInProgress progress_{&store_};
  const bool in_forward_ = !store_.in_plain_backward();
  // Forward gradients are off inside Function.forward, where a kernel may write unseen.
  const bool sees_all_writes_ =
      in_forward_ && c10::AutogradState::get_tls_state().get_fw_grad_mode();
  bool on_side_stream_ = false;

  c10::SmallVector<Write, 1> writes_;
  Values undone_;                       // the states of buffers that an inverse will bring back
  torch::jit::Stack update_arguments_;  // those of an update that copies, for after the call
  Ptr<Value> reshaped_;                 // its version rises, and its data stays
  at::Tensor reshaped_tensor_;
  Ptr<Value> source_;  // see `find_source`
  Layout source_layout_;
  at::Tensor unread_;  // see `find_unread`
};

}  // namespace retape
