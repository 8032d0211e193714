// Running one operator within the limit of its device: what it is about to take, how to run it
// again after memory has run out, and how to split it if it takes lists.
//
// Neither a second attempt nor a split changes the bits of any result.
#pragma once

#include "calls.h"
#include "limits.h"

namespace retape {

// Return the number of elements that the arguments of a call spell out for its result, if they do.
inline std::optional<int64_t> stated_elements(const Operator& op, Arguments arguments,
                                              const at::Tensor* first, int64_t input_elements) {
  for (const std::string_view name : {"size", "input_sizes", "output_size", "repeats"}) {
    const int place = op.place_of(name.data());
    if (place < 0 || !arguments[place].isIntList()) continue;
    const auto sizes = arguments[place].toIntVector();
    int64_t count = c10::multiply_integers(sizes);
    if (name == "repeats") count *= input_elements;
    if (name == "output_size" && input_elements) {
      const int64_t batch_dimensions = first->dim() - int64_t(sizes.size());
      for (int64_t i = 0; i < batch_dimensions; ++i) count *= first->size(i);
    }
    return count;
  }
  return std::nullopt;
}

// Estimate the bytes of a call's results from its arguments. Running its meta kernel would be
// exact, but many of those are written in Python and take longer than the call itself.
inline int64_t estimate_results(const Operator& op, Arguments arguments) {
  if (!op.writes.empty()) return 0;
  c10::SmallVector<const at::Tensor*, 4> tensors;
  int64_t elements = 0, itemsize = 0;
  each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_nested()) return;
    tensors.push_back(&tensor);
    elements += tensor.numel();
    const bool is_index = tensor.scalar_type() == at::kLong && itemsize;
    if (!is_index) itemsize = std::max<int64_t>(itemsize, tensor.element_size());
  });
  const int dtype = op.place_of("dtype");
  if (dtype >= 0 && arguments[dtype].isInt())
    itemsize = c10::elementSize(arguments[dtype].toScalarType());
  if (!itemsize) itemsize = c10::get_default_dtype().itemsize();

  const at::Tensor* first = tensors.empty() ? nullptr : tensors.front();
  if (const auto count = stated_elements(op, arguments, first, elements)) return *count * itemsize;
  if (!first) return 0;
  const at::Tensor* last = tensors.back();
  auto width = [](const at::Tensor* t) { return t->dim() ? std::max<int64_t>(t->size(-1), 1) : 1; };
  if (op.product == Operator::Product::kMatmul && tensors.size() > 1) {
    const at::Tensor* left = tensors[tensors.size() - 2];
    const int64_t columns = last->dim() > 1 ? width(last) : 1;
    return left->numel() / width(left) * columns * itemsize;
  }
  if (op.product == Operator::Product::kAttention) return first->numel() * itemsize;
  const int64_t row_bytes = width(first) * first->element_size();
  if (op.base == "embedding") return last->numel() * row_bytes;
  if (op.base == "embedding_dense_backward") return arguments[2].toInt() * row_bytes;
  if (!op.pointwise) return elements * itemsize;
  c10::SmallVector<int64_t, 6> shape;  // after broadcasting, from the last dimension on
  for (const at::Tensor* tensor : tensors) {
    shape.resize(std::max<size_t>(shape.size(), tensor->dim()), 1);
    for (int64_t i = 0; i < tensor->dim(); ++i) shape[i] = std::max(shape[i], tensor->size(-1 - i));
  }
  return c10::multiply_integers(shape) * itemsize;
}

// The state before a call on an accelerator, to go back to if the call runs out of memory.
class Restart {
 public:
  // A call that writes may have done so before it failed. Running statistics are an exception: they
  // are small, so once memory has been short they are copied.
  static bool is_possible(const Store& store, const Operator& op, c10::Device device) {
    if (device.is_cpu() || !op.is_aten) return false;
    const bool writes_only_statistics = op.writes.empty() && !op.statistics.empty();
    return op.only_reads() || (writes_only_statistics && store.has_evicted);
  }

  Restart(const Operator& op, Arguments arguments, c10::Device device)
      : op_(op), arguments_(arguments.vec()) {
    if (!op.draws(arguments)) return;
    generator_ = generator_of(op, arguments, device);
    generator_before_ = copy_of(generator_);
  }

  // This allocates, so it is a part of each attempt.
  void copy_statistics() {
    if (!op_.updates_statistics(arguments_)) return;
    for (int place : op_.statistics) {
      each_tensor(arguments_[place], [&](const at::Tensor& tensor) {
        const at::Tensor data = tensor.variable_data();
        statistics_.emplace_back(data, data.clone());
      });
    }
  }

  // Put the arguments back on `stack`, from the place `first` on, and undo what the attempt did.
  void reset(torch::jit::Stack& stack, size_t first) {
    stack.resize(first);
    stack.insert(stack.end(), arguments_.begin(), arguments_.end());
    if (generator_.defined()) copy_state(generator_, generator_before_);
    for (const auto& [tensor, copy] : std::exchange(statistics_, {})) tensor.copy_(copy);
  }

 private:
  const Operator& op_;
  const torch::jit::Stack arguments_;
  at::Generator generator_, generator_before_;
  std::vector<std::pair<at::Tensor, at::Tensor>> statistics_;
};

// Collectives, and kernels on a side stream, use memory at times that the tape cannot know.
inline void keep_near(Store& store, c10::Device device, Arguments tensors) {
  Locked locked(store.lock);
  const auto limiter = limiter_of(store, device);
  if (!limiter) return;
  each_tensor(tensors, [&](const at::Tensor& tensor) {
    if (!is_plain(tensor) || tensor.device() != device) return;
    if (is_large(storage_of(tensor))) limiter->pager.track(storage_of(tensor))->fixed = true;
  });
}

// Run `body`, which replaces the arguments of `op` on `stack` by its results, within the limit.
template <class Body>
void run_operator(Store& store, const Operator& op, c10::Device device, torch::jit::Stack& stack,
                  Body body) {
  const bool is_limited = device.is_cpu() ? store.has_peak : store.is_limited();
  if (!is_limited) return body();
  const size_t first = stack.size() - op.schema.arguments().size();
  auto top = [&] { return Arguments(stack).slice(first); };
  const bool on_side_stream = !store.streams.is_current(device);
  const bool is_asynchronous = on_side_stream || op.special == Operator::Special::kCollective ||
                               op.special == Operator::Special::kRecordStream;
  if (is_asynchronous) keep_near(store, device, top());

  CallInfo info{op.is_aten ? CallInfo::kOperator : CallInfo::kForeignOperator, op.name};
  if (!device.is_cpu()) info.estimate = estimate_results(op, top());
  // A side stream reads a far storage where it is, since it would not wait for a copy.
  if (!on_side_stream) {
    each_tensor(top(), [&](const at::Tensor& tensor, int argument, int) {
      if (!is_plain(tensor) || !op.reads_elements(argument) || !is_large(storage_of(tensor)))
        return;
      info.uses(storage_of(tensor), op.may_write(argument));
    });
  }

  std::optional<Restart> restart;
  if (Restart::is_possible(store, op, device)) restart.emplace(op, top(), device);
  auto attempt = [&] {
    if (restart) restart->copy_statistics();
    body();
    if (is_asynchronous) keep_near(store, device, top());
    Results results;
    each_tensor(top(), [&](const at::Tensor& tensor) {
      if (is_plain(tensor) && is_large(storage_of(tensor))) results.push_back(storage_of(tensor));
    });
    return results;
  };
  auto reset = [&] {
    if (restart) restart->reset(stack, first);
    return restart.has_value();
  };
  run_within_limit(store, device, info, attempt, reset);
}

// Operators over lists of tensors, as in optimizers and clipping, take a whole model in one call.
// Each tensor is computed by itself, so running a few at a time gives the same bits, unless one odd
// tensor would have sent the whole list to another kernel.
inline bool is_separable(Arguments arguments) {
  const size_t count = arguments[0].toListRef().size();
  for (const auto& argument : arguments) {
    const size_t length = argument.isList() ? argument.toListRef().size() : 0;
    if (length && length != count) return false;  // torch is going to refuse the call
  }
  bool separable = true;
  each_tensor(arguments, [&](const at::Tensor& tensor, int argument, int item) {
    separable &= !(c10::GradMode::is_enabled() && tensor.requires_grad());
    if (item < 0) return;
    separable &= is_plain(tensor);
    if (!separable || tensor.is_cpu()) return;
    const at::Tensor& first = arguments[argument].toListRef()[0].toTensor();
    separable = tensor.is_non_overlapping_and_dense() && tensor.dtype() == first.dtype();
  });
  return separable;
}

// Return the places at which to cut the lists of a call, or none if it fits as it is.
inline std::vector<size_t> cuts_for(Limiter& limiter, const Operator& op, Arguments arguments) {
  constexpr int64_t kPiecesPerCeiling = 16;
  if (!is_separable(arguments)) return {};
  std::vector<int64_t> sizes(arguments[0].toListRef().size());
  int64_t needed = 0;
  each_tensor(arguments, [&](const at::Tensor& tensor, int argument, int item) {
    if (item < 0) return;
    const int64_t result = op.writes.empty() && argument == 0 ? tensor.nbytes() : 0;
    sizes[item] += tensor.nbytes() + result;
    needed += far_bytes(*storage_of(tensor)) + result;
  });
  if (limiter.level() + needed <= limiter.ceiling()) return {};
  std::vector<size_t> cuts;
  int64_t piece = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (piece && piece + sizes[i] > limiter.ceiling() / kPiecesPerCeiling) {
      cuts.push_back(i);
      piece = 0;
    }
    piece += sizes[i];
  }
  return cuts;
}

// Replace the arguments on `stack` by the results of `call` on each piece of their lists.
template <class Call>
void run_in_pieces(const Operator& op, torch::jit::Stack& stack, std::vector<size_t> cuts,
                   Call call) {
  const torch::jit::Stack arguments = torch::jit::pop(stack, op.schema.arguments().size());
  const int scalars = op.place_of("scalars");
  cuts.push_back(arguments[0].toListRef().size());
  torch::jit::Stack results;
  size_t begin = 0;
  for (size_t end : cuts) {
    torch::jit::Stack piece = arguments;
    for (c10::IValue& argument : piece) {
      if (!argument.isList() || argument.toListRef().empty()) continue;
      c10::impl::GenericList part(argument.toList().elementType());
      for (size_t i = begin; i < end; ++i) part.push_back(argument.toListRef()[i]);
      argument = std::move(part);
    }
    if (scalars >= 0 && piece[scalars].isTensor()) {
      piece[scalars] = piece[scalars].toTensor().slice(0, begin, end);
    }
    call(piece);
    if (begin == 0) {
      results = std::move(piece);
    } else {
      for (size_t i = 0; i < piece.size(); ++i) results[i].toList().append(piece[i].toList());
    }
    begin = end;
  }
  std::move(results.begin(), results.end(), std::back_inserter(stack));
}

}  // namespace retape
