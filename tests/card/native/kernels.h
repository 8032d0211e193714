// How an operator runs on the card: the CPU's kernel works on the same bytes, and what it returns
// is copied into device memory.
//
// So a call makes one allocation for each new result, and makes it last. If that fails, the call
// has already written to its arguments and drawn its random numbers, which is the worst that a real
// kernel may have done.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "dry.h"
#include "substitutes.h"

namespace card {

// Give `storage` new memory on its own device, with the first bytes of `contents`.
inline void reallocate(c10::StorageImpl& storage, size_t nbytes, const c10::StorageImpl& contents) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = allocator.allocate(nbytes);
  const size_t kept = std::min(nbytes, contents.nbytes());
  if (kept && contents.data() && (!settings.dry || nbytes <= dry::kMostData)) {
    std::memcpy(data.get(), contents.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op),
        name_(op.operator_name().name.substr(std::strlen("aten::"))),
        arguments_(std::move(arguments)) {
    find_operands();
  }

  Stack run() {
    c10::DeviceGuard guard(c10::Device(device_type, device_.value_or(current_device)));
    launch();
    const RandomState random = draw();
    if (settings.dry) return run_dry(random);
    const Outcome outcome = compute(c10::kCPU, random);
    if (name_ == "convolution") choose_plan(outcome.results[0].toTensor());
    return publish(outcome);
  }

 private:
  struct Operand {
    Tensor tensor;
    bool is_written, is_out;
  };

  // What a call on stand-ins came to. There is one stand-in for each operand.
  struct Outcome {
    std::vector<Tensor> stand_ins;
    Stack results;
  };

  void find_operands() {
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const IValue& value = arguments_[index];
      const c10::Argument& declared = op_.schema().arguments()[index];
      if (value.isDevice() && value.toDevice().has_index()) device_ = value.toDevice().index();
      for_each_tensor(value, [&](const Tensor& tensor) {
        const bool may_be_on_host = tensor.dim() == 0 || declared.name() == "indices";
        if (tensor.is_cpu() && may_be_on_host) return;
        const bool is_here = is_on_card(tensor) && (!device_ || *device_ == tensor.get_device());
        TORCH_CHECK(is_here, "Expected all tensors to be on the same device, but ", declared.name(),
                    " of ", name_, " is on ", tensor.device());
        device_ = tensor.get_device();
        const bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
        operands_.push_back({tensor, is_written, declared.is_out()});
      });
    }
  }

  void launch() const {
    const bool waits = host_needs_result();
    std::lock_guard lock(mutex);
    const int stream = current_stream(current_device);
    streams.launch(stream, name_);
    for (const Operand& operand : operands_) access(stream, operand.tensor, operand.is_written);
    if (waits) streams.host_waits(streams.clock(stream), name_);
  }

  bool host_needs_result() const {
    if (name_ != "index" && name_ != "_index_put_impl_") {
      return op_.hasTag(at::Tag::data_dependent_output) ||
             op_.hasTag(at::Tag::dynamic_output_shape);
    }
    bool has_mask = false;
    for_each_tensor(named()["indices"], [&](const Tensor& index) {
      has_mask |= is_on_card(index) && index.itemsize() == 1;
    });
    return has_mask;
  }

  RandomState draw() const {
    if (!op_.hasTag(at::Tag::nondeterministic_seeded)) return {};
    const IValue dropout = named()["dropout_p"];
    if (!dropout.isNone() && (dropout.toDouble() == 0 || name_.ends_with("backward"))) return {};
    const IValue given = named()["generator"];
    at::Generator generator = given.isNone() ? at::Generator() : given.toGenerator();
    if (!generator.defined()) generator = default_generators[current_device];
    TORCH_CHECK(generator.device().type() == device_type, "Expected a '", device_type,
                "' device type for generator but found '", generator.device().type(), "'");
    return generator.get<Generator>()->draw();
  }

  // If its workspace does not fit, cuDNN quietly takes a plan that rounds differently.
  static void choose_plan(const Tensor& result) {
    try {
      allocator.allocate(settings.convolution_workspace);
    } catch (const c10::OutOfMemoryError&) {
      InsideKernel inside;
      result.nextafter_(result * 2);
    }
  }

  // Run the call on stand-ins, which are CPU or meta tensors.
  Outcome compute(c10::DeviceType where, RandomState random) const {
    Outcome outcome;
    std::map<c10::StorageImpl*, c10::Storage> storages;
    auto stand_in = [&](const Tensor& tensor) {
      if (tensor.is_cpu()) return tensor;
      c10::Storage& storage = storages[tensor.storage().unsafeGetStorageImpl()];
      if (!storage && where == c10::kCPU) storage = borrow(tensor.storage());
      if (!storage) storage = new_storage(tensor.storage().nbytes(), c10::GetAllocator(where));
      const auto key = where == c10::kCPU ? c10::DispatchKey::CPU : c10::DispatchKey::Meta;
      return outcome.stand_ins.emplace_back(laid_out_like(tensor, storage, key));
    };
    Stack stack;
    for (const IValue& value : arguments_) {
      stack.push_back(value.isDevice() ? c10::Device(where) : map_tensors(value, stand_in));
    }
    const auto generator = op_.schema().argumentIndexWithName("generator");
    if (generator) stack[*generator] = where == c10::kCPU ? IValue(random.on_cpu()) : IValue();

    InsideKernel inside;
    const Substitute substitute = substitute_for(op_.operator_name());
    if (substitute && where == c10::kCPU) {
      stack = substitute({op_.schema(), stack}, random);
    } else {
      op_.callBoxed(stack);
    }
    outcome.results = std::move(stack);
    return outcome;
  }

  // Return the results as tensors of the device.
  Stack publish(const Outcome& outcome) const {
    for (size_t index = 0; index < operands_.size(); ++index) {
      if (operands_[index].is_written) follow(operands_[index], outcome.stand_ins[index]);
    }
    std::map<c10::StorageImpl*, c10::Storage> copies;
    auto on_card = [&](const Tensor& result) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          result.has_storage() && !result.is_quantized() && !result.is_nested(),
          "The simulated card has no kernel for ", name_);
      for (size_t index = 0; index < operands_.size(); ++index) {
        if (result.is_same(outcome.stand_ins[index])) return operands_[index].tensor;
      }
      c10::Storage& storage = copies[result.storage().unsafeGetStorageImpl()];
      if (!storage) storage = new_storage(result.storage().nbytes(), &allocator);
      const Tensor copy = laid_out_like(result, storage, dispatch_key);
      access(current_stream(current_device), copy, /*writes=*/true);
      fill(storage, result.storage());
      return copy;
    };
    auto on_host = [](const Tensor& result) {
      return result.is_meta() ? at::scalar_tensor(0, result.scalar_type()) : result;
    };
    Stack results;
    for (const IValue& result : outcome.results) {
      const bool stays = name_ == "_scaled_dot_product_efficient_attention" && results.size() >= 2;
      results.push_back(stays ? map_tensors(result, on_host) : map_tensors(result, on_card));
    }
    return results;
  }

  static void fill(const c10::Storage& storage, const c10::Storage& result) {
    const size_t nbytes = storage.nbytes();
    if (!nbytes || (settings.dry && nbytes > dry::kMostData)) return;
    if (result.device_type() == c10::kMeta) {
      std::memset(storage.mutable_data(), 0, nbytes);
    } else {
      std::memcpy(storage.mutable_data(), result.data(), nbytes);
    }
  }

  // A kernel may have resized or restrided what it wrote to.
  static void follow(const Operand& operand, const Tensor& stand_in) {
    const Tensor& tensor = operand.tensor;
    auto& storage = *tensor.storage().unsafeGetStorageImpl();
    const auto& written = *stand_in.storage().unsafeGetStorageImpl();
    const bool is_reshaped =
        tensor.sizes() != stand_in.sizes() || tensor.strides() != stand_in.strides();
    const bool has_moved = stand_in.is_meta() ? is_reshaped && written.nbytes() > storage.nbytes()
                                              : written.data() != storage.data();
    if (has_moved) reallocate(storage, written.nbytes(), written);
    if (is_reshaped) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
    }
    if (has_moved) access(current_stream(current_device), tensor, /*writes=*/true);
    if (stand_in.is_meta() && operand.is_out) dry::clear(tensor);
  }

  Stack run_dry(RandomState random) const {
    bool is_computed = true;
    auto check = [&](const Tensor& tensor) { is_computed &= dry::is_computed(tensor); };
    for (const Operand& operand : operands_) check(operand.tensor);
    // In place, there are no shapes to find.
    if (!is_computed && name_.ends_with('_') && op_.schema().returns().size() <= 1) {
      return Stack(arguments_.begin(), arguments_.begin() + op_.schema().returns().size());
    }
    const Outcome* shapes = meta_outcome();
    if (shapes) {
      for (const IValue& result : shapes->results) for_each_tensor(result, check);
      if (!is_computed) return publish(*shapes);
    }
    // What depends on the data, or has no meta kernel, has to run.
    for (const Operand& operand : operands_) {
      TORCH_CHECK(operand.tensor.nbytes() <= 256 * kMiB, "A dry run found no shapes for ", name_,
                  ", and its arguments are too large to run it.");
    }
    return publish(compute(c10::kCPU, random));
  }

  // Most meta kernels are slow Python, so each signature runs once. Null if the kernel refuses.
  const Outcome* meta_outcome() const {
    static auto& known = *new std::unordered_map<std::string, const Outcome*>;
    if (host_needs_result()) return nullptr;
    const dry::Signature signature(op_.schema(), arguments_);
    {
      std::lock_guard lock(mutex);
      const auto found = known.find(signature.bytes());
      if (found != known.end()) return found->second;
    }
    const Outcome* outcome = nullptr;
    try {
      outcome = new Outcome(compute(c10::kMeta, {}));
    } catch (const std::exception&) {
      // The CPU's kernel then runs, and raises if the call itself is at fault.
    }
    std::lock_guard lock(mutex);
    return known[signature.bytes()] = outcome;
  }

  Arguments named() const { return {op_.schema(), arguments_}; }

  const c10::OperatorHandle& op_;
  std::string name_;
  Stack arguments_;
  std::vector<Operand> operands_;
  std::optional<c10::DeviceIndex> device_;
};

inline void run_kernel(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (IValue& result : call.run()) stack->push_back(std::move(result));
}

}  // namespace card
