// Registers the card's kernels with the dispatcher.
#pragma once

#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "copies.h"
#include "kernels.h"

namespace card {

// Fresh memory reads as NaN. Filling it is not work on a stream, so it must not disturb any.
inline Tensor scrambled(at::TensorBase tensor) {
  const size_t nbytes = tensor.storage().nbytes();
  std::lock_guard lock(mutex);
  if (nbytes && !streams.has_late_copies() && (!settings.dry || nbytes <= dry::kMostData)) {
    std::memset(tensor.storage().mutable_data(), settings.dry ? 0 : 0xff, nbytes);
  }
  return tensor;
}

using OptionalType = std::optional<c10::ScalarType>;
using OptionalLayout = std::optional<c10::Layout>;
using OptionalDevice = std::optional<c10::Device>;

inline Tensor empty(c10::IntArrayRef sizes, OptionalType dtype, OptionalLayout,
                    OptionalDevice device, std::optional<bool> pin_memory,
                    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return scrambled(at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(dispatch_key),
                                             c10::dtype_or_default(dtype), format));
}

inline Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, OptionalType dtype,
                            OptionalLayout, OptionalDevice device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return scrambled(at::detail::empty_strided_generic(
      sizes, strides, &allocator, c10::DispatchKeySet(dispatch_key), c10::dtype_or_default(dtype)));
}

// Zeros that have no memory, for forward-mode derivatives.
inline Tensor zero_tensor(c10::IntArrayRef sizes, OptionalType dtype, OptionalLayout,
                          OptionalDevice device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  const auto keys = c10::DispatchKeySet(dispatch_key).add(c10::DispatchKey::ZeroTensor);
  const auto type = c10::scalarTypeToTypeMeta(c10::dtype_or_default(dtype));
  c10::Storage storage = new_storage(0, &allocator);
  storage.set_nbytes(c10::multiply_integers(sizes) * type.itemsize());
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, type);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

inline Tensor& set_empty(Tensor& tensor) {
  c10::DeviceGuard guard(tensor.device());
  return tensor.set_(new_storage(0, &allocator), 0, {0}, {});
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// For views, set_ and resize_, the CPU's kernel serves any device.
inline void edit_metadata(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor& self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  c10::DeviceGuard guard(self.device());
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

// A CPU-only build would abort on a nested tensor of the device.
inline void refuse(const c10::OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The simulated card has no kernel for ", op.operator_name());
}

inline bool only_edits_metadata(const c10::FunctionSchema& schema) {
  const auto& name = schema.name();
  if (name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to") return true;
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias && !alias->isWrite();
}

// A fallback would not do, since composite kernels outrank it.
inline void register_operators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", dispatch_key, __FILE__, 0);
  std::set<std::string> done;
  auto add = [&](const std::string& name, auto kernel) {
    if (done.insert(name).second) library.impl(name.c_str(), std::move(kernel));
  };
  add("aten::empty.memory_format", TORCH_FN(empty));
  add("aten::empty_strided", TORCH_FN(empty_strided));
  add("aten::_efficientzerotensor", TORCH_FN(zero_tensor));
  add("aten::set_", TORCH_FN(set_empty));
  add("aten::record_stream", TORCH_FN(record_stream));
  add("aten::copy_", TORCH_FN(copy));
  add("aten::_fused_sdp_choice", TORCH_FN(attention::choose));
  // These would choose among kernels that only CUDA has.
  for (const char* name : {"aten::convolution", "aten::convolution_backward"}) {
    add(name, torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
  for (const char* name :
       {"aten::_nested_tensor_from_tensor_list", "aten::_nested_view_from_buffer"}) {
    add(name, torch::CppFunction::makeFromBoxedFunction<&refuse>());
  }

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !substitute_for(name)) continue;
    add(c10::toString(name), only_edits_metadata(op->schema())
                                 ? torch::CppFunction::makeFromBoxedFunction<&edit_metadata>()
                                 : torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(attention::choose);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(attention::choose);
}

}  // namespace card
