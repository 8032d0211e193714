// What the engine knows of an operator: the facts of _torch/operators.py, and what depends on a
// call's arguments.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_unique.h>

#include "tensors.h"

namespace retape {

using Arguments = c10::ArrayRef<c10::IValue>;

// The twin of `Operator` in _torch/operators.py, which explains each field.
struct Operator {
  enum class Repeatable { kNever, kAlways, kOnCpu, kIfOrdered, kIfStable, kProduct, kConvolution };
  enum class Copies { kNever, kAlways, kIfByANumber, kIfAllTheSame };
  enum class Product { kNone, kMatmul, kSummedMatmul, kConvolution, kAttention };
  enum class Special {
    kNone,
    kEmpty,
    kBernoulli,
    kIndexCopy,
    kIndexPut,
    kPut,
    kBatchNorm,
    kRecurrence,
    kResize,
    kReshape,
    kGatherParameters,
    kEarlyGradients,
    kCollective,
    kRecordStream,
  };

  const c10::FunctionSchema schema;
  const py::object described, name;
  const std::string base;
  const std::vector<int> writes, statistics;
  const Repeatable repeatable;
  const Copies copies;
  const Product product;
  const Special special;
  const bool is_aten, seeded, shape_only, fills, takes_lists, lowered_inside;
  const bool keeps_two_values, updates, pointwise;
  const int usable_results, workspace;
  const int training, dropout, device, generator;  // the places of these arguments, or -1
  std::optional<c10::OperatorHandle> with_generator;

  Operator(const c10::OperatorHandle& handle, py::object op)
      : schema(handle.schema()),
        described(op),
        name(op.attr("name")),
        base(op.attr("base").cast<std::string>()),
        writes(op.attr("writes").cast<std::vector<int>>()),
        statistics(op.attr("statistics").cast<std::vector<int>>()),
        repeatable(Repeatable(number("repeatable"))),
        copies(Copies(number("copies"))),
        product(Product(number("product"))),
        special(Special(number("special"))),
        is_aten(!base.empty()),
        seeded(number("seeded")),
        shape_only(number("shape_only")),
        fills(number("fills")),
        takes_lists(number("takes_lists")),
        lowered_inside(number("lowered_inside")),
        keeps_two_values(number("keeps_two_values")),
        updates(number("updates")),
        pointwise(number("pointwise")),
        usable_results(number("usable_results")),
        workspace(number("workspace")),
        training(place_of("training")),
        dropout(product == Product::kAttention ? place_of("dropout_p") : -1),
        device(place_of("device")),
        generator(place_of("generator")) {
    if (py::object overload = unless_none(op.attr("with_generator"))) {
      with_generator =
          c10::Dispatcher::singleton().findSchema({schema.name(), overload.cast<std::string>()});
    }
  }

  int place_of(const char* argument) const {
    return schema.argumentIndexWithName(argument).value_or(-1);
  }
  bool only_reads() const {
    return writes.empty() && statistics.empty() && special != Special::kReshape;
  }
  bool draws(Arguments arguments) const {
    return seeded && (dropout < 0 || arguments[dropout].toDouble() != 0);
  }
  // Schemas do not mention the writes to running statistics, or to cuDNN's state for dropout.
  bool may_write(int place) const {
    auto has = [&](const auto& places) { return std::count(places.begin(), places.end(), place); };
    return has(writes) || has(statistics) || schema.arguments()[place].name() == "dropout_state";
  }

  bool updates_statistics(Arguments arguments) const {
    return !statistics.empty() && (training < 0 || arguments[training].toBool());
  }

 private:
  int number(const char* field) const { return described.attr(field).cast<int>(); }
};

// Descriptions are never freed, since recipes point to them.
inline const Operator& describe(const c10::OperatorHandle& handle) {
  static auto& known = *new ska::flat_hash_map<c10::OperatorHandle, const Operator*>;
  auto found = known.find(handle);
  // Any other operator can be defined anew, at the address of one that was removed.
  if (found != known.end() &&
      (found->second->is_aten || found->second->schema == handle.schema())) {
    return *found->second;
  }
  const auto& name = handle.operator_name();
  auto* made = new Operator(handle, python->describe(name.name, name.overload_name));
  return *(known[handle] = made);
}

// Calls `visit(tensor, argument, item)` for each tensor, where item is -1 outside a list.
template <class Visit>
void each_tensor(Arguments values, Visit visit) {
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

// Return the device on which a call computes: that of its result, or an accelerator that it reads.
inline c10::Device device_of(const Operator& op, Arguments arguments) {
  c10::Device device = at::kCPU;
  if (op.device >= 0 && arguments[op.device].isDevice()) device = arguments[op.device].toDevice();
  if (device.is_cpu()) {
    each_tensor(arguments, [&](const at::Tensor& tensor, int, int) {
      if (device.is_cpu() && !tensor.is_cpu()) device = tensor.device();
    });
  }
  if (device.is_cpu() || device.is_meta() || device.has_index()) return device;
  return c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

inline bool is_autocasting() {
  return !c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(
      c10::autocast_dispatch_keyset);
}

inline bool writes_by_index(const Operator& op) {
  using Special = Operator::Special;
  return op.special == Special::kIndexCopy || op.special == Special::kIndexPut ||
         op.special == Special::kPut;
}

// Whether a write by index has one index, with no place in it twice. If not, threads race.
inline bool writes_each_place_once(const Operator& op, Arguments arguments) {
  const at::Tensor& target = arguments[0].toTensor();
  at::Tensor index;
  int64_t size = target.numel(), dimension = 0;
  if (op.special == Operator::Special::kPut) {
    index = arguments[1].toTensor();
  } else if (op.special == Operator::Special::kIndexCopy) {
    index = arguments[2].toTensor();
    dimension = arguments[1].toInt() + (arguments[1].toInt() < 0 ? target.dim() : 0);
  } else {
    int count = 0;
    each_tensor(arguments.slice(1, 1), [&](const at::Tensor& tensor, int, int item) {
      index = tensor;
      dimension = item;
      ++count;
    });
    if (count != 1) return false;
  }
  if (op.special != Operator::Special::kPut) {
    size = 0 <= dimension && dimension < target.dim() ? target.size(dimension) : 1;
  }
  if (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte) return true;
  const at::Tensor places = index.remainder(std::max<int64_t>(size, 1));
  return std::get<0>(at::_unique(places, /*sorted=*/false)).numel() == index.numel();
}

// Whether this call would give the same bits again, on its device and with today's flags.
inline bool is_repeatable(const Operator& op, Arguments arguments, c10::Device device) {
  using Repeatable = Operator::Repeatable;
  if (op.repeatable == Repeatable::kNever) return false;
  if (op.lowered_inside && is_autocasting()) return false;
  const at::Context& context = at::globalContext();
  const bool ordered = context.deterministicAlgorithms();
  if (device.is_cpu()) {
    return !writes_by_index(op) || ordered || at::get_num_threads() == 1 ||
           writes_each_place_once(op, arguments);
  }
  // ROCm takes other kernels for these during backward.
  auto differs_in_backward = [&] {
    return arguments[0].toTensor().scalar_type() == at::kHalf &&
           !python->version.attr("hip").is_none();
  };
  switch (op.repeatable) {
    case Repeatable::kAlways:
      return true;
    case Repeatable::kIfOrdered:
      return ordered;
    case Repeatable::kIfStable: {
      const int stable = op.place_of("stable");
      return stable >= 0 && arguments[stable].isBool() && arguments[stable].toBool();
    }
    case Repeatable::kProduct:
      return !differs_in_backward();
    case Repeatable::kConvolution:
      // cuDNN and MIOpen choose a plan for each thread, by timing or by the workspace that they can
      // get at that moment. Backward has a thread of its own, and less room.
      return !(device.is_cuda() && context.userEnabledCuDNN()) && !differs_in_backward() &&
             !context.benchmarkCuDNN() && (ordered || !arguments[6].toBool());
    default:
      return false;
  }
}

// Whether the call is meant to write every element of its first argument, and read none.
// `empty_like(x).index_copy_(0, order, x)` is how a permutation is undone. Were an index to occur
// twice, the program itself would go on with undefined rows.
inline bool fills(const Operator& op, Arguments arguments) {
  if (op.special != Operator::Special::kIndexCopy) return op.fills;
  const at::Tensor& target = arguments[0].toTensor();
  const int64_t dimension = arguments[1].toInt();
  return -target.dim() <= dimension && dimension < target.dim() &&
         arguments[2].toTensor().numel() == target.size(dimension);
}

// Estimate the bytes of a call's results from its arguments. Running its meta kernel would be
// exact, but many of those are written in Python and take longer than the call itself.
inline int64_t estimate_results(const Operator& op, Arguments arguments) {
  c10::SmallVector<const at::Tensor*, 4> tensors;
  int64_t total = 0, itemsize = 0;
  each_tensor(arguments, [&](const at::Tensor& tensor, int, int) {
    if (tensor.layout() != at::kStrided || tensor.is_nested()) return;
    tensors.push_back(&tensor);
    total += tensor.numel();
    const bool is_index = tensor.scalar_type() == at::kLong && itemsize;
    if (!is_index) itemsize = std::max<int64_t>(itemsize, tensor.element_size());
  });
  if (!op.writes.empty()) return 0;
  if (const int dtype = op.place_of("dtype"); dtype >= 0 && arguments[dtype].isInt()) {
    itemsize = c10::elementSize(arguments[dtype].toScalarType());
  }
  if (!itemsize) itemsize = c10::get_default_dtype().itemsize();
  auto last = [](const at::Tensor* t) { return t->dim() ? std::max<int64_t>(t->size(-1), 1) : 1; };
  for (const char* name : {"size", "input_sizes", "output_size", "repeats"}) {
    const int place = op.place_of(name);
    if (place < 0 || !arguments[place].isIntList()) continue;
    const auto sizes = arguments[place].toIntVector();
    int64_t count = c10::multiply_integers(sizes);
    if (name[0] == 'r') count *= total;
    for (int64_t i = 0; name[0] == 'o' && total && i < tensors[0]->dim() - int(sizes.size()); ++i) {
      count *= tensors[0]->size(i);
    }
    return count * itemsize;
  }
  if (tensors.empty()) return 0;
  const at::Tensor *first = tensors[0], *final = tensors.back();
  if (op.product == Operator::Product::kMatmul && tensors.size() > 1) {
    const at::Tensor* left = tensors[tensors.size() - 2];
    return left->numel() / last(left) * (final->dim() > 1 ? last(final) : 1) * itemsize;
  }
  if (op.product == Operator::Product::kAttention) return first->numel() * itemsize;
  if (op.base == "embedding") return final->numel() * last(first) * first->element_size();
  if (op.base == "embedding_dense_backward") {
    return arguments[2].toInt() * last(first) * first->element_size();
  }
  if (!op.pointwise) return total * itemsize;
  c10::SmallVector<int64_t, 6> shape;  // from the last dimension on
  for (const at::Tensor* tensor : tensors) {
    shape.resize(std::max<size_t>(shape.size(), tensor->dim()), 1);
    for (int64_t i = 0; i < tensor->dim(); ++i) shape[i] = std::max(shape[i], tensor->size(-1 - i));
  }
  return c10::multiply_integers(shape) * itemsize;
}

}  // namespace retape
