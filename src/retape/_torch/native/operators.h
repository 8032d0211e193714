// What the engine knows of an operator: the facts of _torch/operators.py, and what depends on a
// call's arguments.
//
// A call counts as repeatable only if it is known to give the same bits again. In doubt, it is not.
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
  const py::object described;
  const py::object name = described.attr("name");
  const std::string base = field<std::string>("base");
  const bool is_aten = !base.empty();
  const std::vector<int> writes = field<std::vector<int>>("writes");
  const std::vector<int> statistics = field<std::vector<int>>("statistics");
  const Repeatable repeatable = Repeatable(field<int>("repeatable"));
  const Copies copies = Copies(field<int>("copies"));
  const Product product = Product(field<int>("product"));
  const Special special = Special(field<int>("special"));
  const bool seeded = field<bool>("seeded");
  const bool shape_only = field<bool>("shape_only");
  const bool fills = field<bool>("fills");
  const bool takes_lists = field<bool>("takes_lists");
  const bool lowered_inside = field<bool>("lowered_inside");
  const bool keeps_two_values = field<bool>("keeps_two_values");
  const bool updates = field<bool>("updates");
  const bool pointwise = field<bool>("pointwise");
  const int usable_results = field<int>("usable_results");
  const int workspace = field<int>("workspace");
  std::optional<c10::OperatorHandle> with_generator;
  // The places of these arguments, or -1.
  const int training = place_of("training");
  const int dropout = product == Product::kAttention ? place_of("dropout_p") : -1;
  const int device = place_of("device");
  const int generator = place_of("generator");

  Operator(const c10::OperatorHandle& handle, py::object op)
      : schema(handle.schema()), described(op) {
    const auto overload = field<std::optional<std::string>>("with_generator");
    if (overload)
      with_generator = c10::Dispatcher::singleton().findSchema({schema.name(), *overload});
  }

  bool may_repeat() const { return repeatable != Repeatable::kNever; }
  bool names_device(Arguments arguments) const {
    return device >= 0 && arguments[device].isDevice();
  }
  bool names_generator(Arguments arguments) const {
    return generator >= 0 && !arguments[generator].isNone();
  }
  int place_of(const char* argument) const {
    return schema.argumentIndexWithName(argument).value_or(-1);
  }
  bool reads_elements(int place) const { return !shape_only || place != 0; }
  bool only_reads() const {
    return writes.empty() && statistics.empty() && special != Special::kReshape;
  }
  bool draws(Arguments arguments) const {
    return seeded && (dropout < 0 || arguments[dropout].toDouble() != 0);
  }
  // Schemas do not mention the writes to running statistics, or to cuDNN's state for dropout.
  bool may_write(int place) const {
    if (contains(writes, place) || contains(statistics, place)) return true;
    return schema.arguments()[place].name() == "dropout_state";
  }

  bool updates_statistics(Arguments arguments) const {
    return !statistics.empty() && (training < 0 || arguments[training].toBool());
  }

 private:
  template <class T>
  T field(const char* key) const {
    return described.attr(key).cast<T>();
  }
};

// Descriptions are never freed, since recipes point to them.
inline const Operator& describe(const c10::OperatorHandle& handle) {
  static auto& known = *new ska::flat_hash_map<c10::OperatorHandle, const Operator*>;
  auto found = known.find(handle);
  // Any other operator can be defined anew, at the address of one that was removed.
  const Operator* op = found == known.end() ? nullptr : found->second;
  if (op && (op->is_aten || op->schema == handle.schema())) return *op;
  const auto& name = handle.operator_name();
  op = new Operator(handle, python->describe(name.name, name.overload_name));
  known[handle] = op;
  return *op;
}

// Calls `visit(tensor)` or `visit(tensor, argument, item)` for each tensor, where item is -1
// outside a list. Wrapped numbers are no tensors here.
template <class Visit>
void each_tensor(Arguments values, Visit visit) {
  auto one = [&](const c10::IValue& value, int argument, int item) {
    if (!value.isTensor()) return;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if constexpr (std::is_invocable_v<Visit, const at::Tensor&>) {
      visit(tensor);
    } else {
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
  if (op.names_device(arguments)) device = arguments[op.device].toDevice();
  if (device.is_cpu()) {
    each_tensor(arguments, [&](const at::Tensor& tensor) {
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
  if (!op.may_repeat()) return false;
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
    case Repeatable::kConvolution: {
      // cuDNN and MIOpen choose a plan for each thread, by timing or by the workspace that they can
      // get at that moment. Backward has a thread of its own, and less room.
      const bool uses_cudnn = device.is_cuda() && context.userEnabledCuDNN();
      if (uses_cudnn || context.benchmarkCuDNN() || differs_in_backward()) return false;
      const bool transposed = arguments[6].toBool();
      return ordered || !transposed;
    }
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

}  // namespace retape
