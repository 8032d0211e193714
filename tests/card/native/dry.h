// Dry mode: real sizes, with shapes and allocations but next to no arithmetic.
//
// Programs branch on small tensors of integers and booleans, such as masks, positions and
// checksums. So small storages hold data, and a call on nothing but those tensors and scalars
// really runs. Every other call takes its shapes from the meta kernel, and its results are zeros.
#pragma once

#include <unordered_map>

#include "tensors.h"

namespace card::dry {

constexpr size_t kMostData = CachingAllocator::kLargestSmall;

// A slab of host memory may be large, and still hold small tensors.
inline bool holds_data(const Tensor& tensor) {
  if (tensor.storage().nbytes() <= kMostData) return true;
  if (tensor.is_meta() || tensor.nbytes() > kMostData) return false;
  return !allocator.device_of(span_of(tensor));
}

inline bool is_computed(const Tensor& tensor) {
  const bool is_exact = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  return (is_exact || tensor.numel() <= 1) && holds_data(tensor);
}

inline void clear(const Tensor& tensor) {
  if (!tensor.numel() || !holds_data(tensor)) return;
  InsideKernel inside;
  cpu_stand_in(tensor).zero_();
}

// All that the shapes of a call's results can depend on, as bytes.
class Signature {
 public:
  Signature(const c10::FunctionSchema& schema, const Stack& arguments) {
    add_bytes(&schema);
    add_bytes(c10::get_default_dtype_as_scalartype());
    for (const IValue& argument : arguments) add(argument);
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
  void add_bytes(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  void add(const IValue& value) {
    if (value.isTensor()) {
      bytes_ += 't';
      if (value.toTensor().defined()) add_tensor(value.toTensor());
    } else if (value.isInt()) {
      bytes_ += 'i';
      add_bytes(value.toInt());
    } else if (value.isDouble()) {
      bytes_ += 'd';
      add_bytes(value.toDouble());
    } else if (value.isBool()) {
      bytes_ += value.toBool() ? 'y' : 'n';
    } else if (value.isList()) {
      bytes_ += '[';
      for (const IValue& item : value.toListRef()) add(item);
    } else if (!value.isNone() && !value.isGenerator()) {
      bytes_ += c10::str(value);
    }
    bytes_ += ';';
  }

  void add_tensor(const Tensor& tensor) {
    add_bytes(tensor.scalar_type());
    add_bytes(tensor.is_cpu());
    add_bytes(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    add_bytes(tensor.dim());
    for (int64_t size : tensor.sizes()) add_bytes(size);
    for (int64_t stride : tensor.strides()) add_bytes(stride);
  }

  std::string bytes_;
};

}  // namespace card::dry
