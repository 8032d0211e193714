// Tensors of the device, and the stand-ins through which the CPU works on their bytes.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "host_memory.h"

namespace card {

using at::Tensor;
using c10::IValue;
using Stack = torch::jit::Stack;

inline bool is_on_card(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == device_type;
}

// From the first element to the last.
inline Span span_of(const Tensor& tensor) {
  char* base = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  char* begin = base + tensor.storage_offset() * tensor.itemsize();
  const auto size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                     tensor.itemsize(), /*storage_offset=*/0);
  return {begin, begin + size};
}

// Tell the race detector that the latest launch on `stream` uses `tensor`.
inline void access(int stream, const Tensor& tensor, bool writes) {
  if (!tensor.numel()) return;
  std::lock_guard lock(mutex);
  const Span span = span_of(tensor);
  TORCH_CHECK(allocator.device_of(span) || pinned.contains(span),
              "CUDA error: an illegal memory access was encountered. A tensor's memory is neither "
              "allocated on the simulated card nor pinned.");
  streams.access(stream, span, writes);
}

inline c10::Storage new_storage(size_t nbytes, c10::Allocator* from) {
  return c10::Storage(c10::Storage::use_byte_size_t(), nbytes, from, /*resizable=*/true);
}

// A CPU storage that does not own its bytes.
inline c10::Storage borrow(const c10::Storage& storage) {
  c10::DataPtr data(const_cast<void*>(storage.data()), c10::kCPU);
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                      c10::GetDefaultCPUAllocator(), /*resizable=*/true);
}

inline Tensor laid_out_like(const Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                           c10::DispatchKeySet(key), like.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  return tensor;
}

inline Tensor cpu_stand_in(const Tensor& tensor) {
  return laid_out_like(tensor, borrow(tensor.storage()), c10::DispatchKey::CPU);
}

inline bool is_list_of_tensors(const IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (is_list_of_tensors(value)) {
    for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

template <class Convert>
IValue map_tensors(const IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!is_list_of_tensors(value)) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, convert));
  return mapped;
}

// While this lives, operators go straight to their kernels. Nothing that watches the program sees
// them: not autograd, autocast, a dispatch mode or a tape.
class InsideKernel {
 public:
  InsideKernel()
      : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
              c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView),
        was_inside_(std::exchange(is_in_kernel, true)) {}
  ~InsideKernel() { is_in_kernel = was_inside_; }

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  bool was_inside_;
};

// The arguments of one call, by name. One that the schema lacks reads as None.
struct Arguments {
  const c10::FunctionSchema& schema;
  const Stack& values;

  IValue operator[](std::string_view name) const {
    const auto index = schema.argumentIndexWithName(name);
    return index ? values[*index] : IValue();
  }

  // Undefined for None.
  Tensor tensor(std::string_view name) const {
    const IValue value = (*this)[name];
    return value.isNone() ? Tensor() : value.toTensor();
  }
};

}  // namespace card
