// Plain tensors, their layouts, and their storages as Python sees them.
#pragma once

#include <torch/csrc/python_headers.h>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/flat_hash_map.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

#include "pool.h"

namespace retape {

namespace py = pybind11;
using c10::DispatchKey;
using c10::DispatchKeySet;

// The Python classes and functions that `configure` was given. They are never freed.
struct Python {
  py::object layout, op, buffer, entry, origin, residence;
  py::object describe, parameter, tensor, module_call, is_checkpoint, is_marked, thread_count,
      version;
  py::object out_of_memory;
};
inline Python* python = nullptr;

// The dispatch key of the recorder. It is above autograd, has no other use in torch, and costs
// nothing while it is off.
constexpr DispatchKey kKey = DispatchKey::DeferredInit;

// The keys of a plain strided tensor, on any backend whose tensors have memory.
inline const DispatchKeySet kPlain = [] {
  uint64_t backends = c10::full_backend_mask;
  using Backend = c10::BackendComponent;
  for (Backend lazy : {Backend::MetaBit, Backend::XLABit, Backend::LazyBit}) {
    backends &= ~DispatchKeySet(lazy).raw_repr();
  }
  return DispatchKeySet(DispatchKeySet::RAW, backends) | c10::autocast_dispatch_keyset |
         DispatchKeySet({DispatchKey::Dense, DispatchKey::AutogradFunctionality,
                         DispatchKey::ADInplaceOrView});
}();
constexpr DispatchKeySet kLazyBits({DispatchKey::Conjugate, DispatchKey::Negative});

inline bool overlaps(DispatchKeySet keys, DispatchKeySet others) {
  return (keys.raw_repr() & others.raw_repr()) != 0;
}

inline bool within(DispatchKeySet keys, DispatchKeySet allowed) {
  return (keys.raw_repr() & ~allowed.raw_repr()) == 0;
}

inline bool is_plain(const at::Tensor& tensor) {
  return within(tensor.key_set(), kPlain | kLazyBits) && tensor.has_storage();
}

inline int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline py::object steal(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object or_none(const py::object& object) {
  return object ? object : py::none();
}

inline py::object unless_none(py::object object) {
  return object.is_none() ? py::object() : std::move(object);
}

inline py::object wrap(const at::Tensor& tensor) {
  return steal(THPVariable_Wrap(tensor));
}

inline py::object wrap(c10::Device device) {
  return steal(THPDevice_New(device));
}

inline c10::Device unwrap_device(py::handle object) {
  if (!THPDevice_Check(object.ptr())) throw py::type_error("expected a device");
  return reinterpret_cast<THPDevice*>(object.ptr())->device;
}

inline const at::Tensor& unwrap(py::handle object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

// Make an instance of a NamedTuple class without running its Python constructor.
template <class... Fields>
py::object row(const py::object& kind, Fields&&... fields) {
  auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
  py::object made = steal(type->tp_alloc(type, sizeof...(Fields)));
  py::object items[] = {[&]() -> py::object {
    if constexpr (std::is_base_of_v<py::handle, std::decay_t<Fields>>) {
      return or_none(py::reinterpret_borrow<py::object>(fields));
    } else {
      return py::cast(fields);
    }
  }()...};
  for (size_t i = 0; i < sizeof...(Fields); ++i) {
    PyTuple_SET_ITEM(made.ptr(), i, items[i].release().ptr());
  }
  return made;
}

template <class Numbers>
py::tuple as_tuple(const Numbers& numbers) {
  py::tuple result(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyTuple_SET_ITEM(result.ptr(), i, PyLong_FromLongLong(numbers[i]));
  }
  return result;
}

// A reference to a storage. Its Python object, which is slow to make, is one more owner for as long
// as the storage lives, however many hold that object.
struct Held {
  c10::Storage own;
  py::object shared;
  c10::StorageImpl* impl = nullptr;

  Held() = default;
  explicit Held(c10::Storage storage) : own(std::move(storage)), impl(own.unsafeGetStorageImpl()) {}
  static Held from(py::handle storage) { return Held(torch::createStorage(storage.ptr())); }

  // For a storage that another tape may hold too, and must not think to be in use.
  static Held through_python(const c10::Storage& storage) {
    Held held;
    held.shared = Held(storage).object(), held.impl = storage.unsafeGetStorageImpl();
    return held;
  }

  explicit operator bool() const { return impl != nullptr; }
  py::object object() const { return impl ? steal(torch::createPyObject(storage())) : py::none(); }
  int64_t nbytes() const { return impl->nbytes(); }
  c10::Storage storage() const {
    return c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(impl));
  }

  // Whether any tensor views it.
  bool is_used() const {
    const size_t others = !shared + (impl->pyobj_slot()->load_pyobj() != nullptr);
    return c10::raw::intrusive_ptr::use_count(impl) > others;
  }
};

struct Geometry {
  at::ScalarType dtype = at::kByte;
  c10::SmallVector<int64_t, 5> size, stride;
  int64_t offset = 0;
  bool conj = false, neg = false;

  Geometry() = default;
  explicit Geometry(const at::Tensor& tensor)
      : dtype(tensor.scalar_type()),
        size(tensor.sizes().begin(), tensor.sizes().end()),
        stride(tensor.strides().begin(), tensor.strides().end()),
        offset(tensor.storage_offset()),
        conj(tensor.is_conj()),
        neg(tensor.is_neg()) {}

  static Geometry from(const py::tuple& fields) {
    Geometry layout;
    layout.dtype = reinterpret_cast<THPDtype*>(fields[0].ptr())->scalar_type;
    for (auto n : fields[1]) layout.size.push_back(n.cast<int64_t>());
    for (auto n : fields[2]) layout.stride.push_back(n.cast<int64_t>());
    layout.offset = fields[3].cast<int64_t>();
    layout.conj = fields[4].cast<bool>();
    layout.neg = fields[5].cast<bool>();
    return layout;
  }

  py::object to_python() const {
    py::handle type(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
    return row(python->layout, type, as_tuple(size), as_tuple(stride), offset, conj, neg);
  }

  int64_t numel() const { return c10::multiply_integers(size); }
  int64_t nbytes() const { return numel() * c10::elementSize(dtype); }

  // Whether the elements are exactly a storage of `total` bytes, each once.
  bool covers(int64_t total) const {
    if (offset || nbytes() != total) return false;
    c10::SmallVector<std::pair<int64_t, int64_t>, 5> dimensions;
    for (size_t i = 0; i < size.size(); ++i) {
      if (size[i] > 1) dimensions.emplace_back(stride[i], size[i]);
    }
    std::sort(dimensions.begin(), dimensions.end());
    int64_t expected = 1;
    for (const auto& [step, count] : dimensions) {
      if (step != expected) return !total;
      expected *= count;
    }
    return true;
  }

  bool operator==(const Geometry&) const = default;

  bool describes(const at::Tensor& tensor) const {
    return dtype == tensor.scalar_type() && offset == tensor.storage_offset() &&
           tensor.sizes().equals(size) && tensor.strides().equals(stride) &&
           conj == tensor.is_conj() && neg == tensor.is_neg();
  }

  at::Tensor on(c10::Storage storage) const {
    DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                                 c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
    if (conj) tensor._set_conj(true);
    if (neg) tensor._set_neg(true);
    return tensor;
  }
};

// A model has few distinct layouts. Sharing them keeps the records of a step in the cache.
class Layout {
 public:
  Layout() = default;
  explicit Layout(const at::Tensor& tensor) {
    static auto& recent = *new std::array<Ptr<const Geometry>, 509>;
    size_t key = tensor.storage_offset() * 64 + size_t(tensor.scalar_type());
    for (int64_t n : tensor.sizes()) key = key * 1000003 + n;
    for (int64_t n : tensor.strides()) key = key * 1000003 + n;
    auto& known = recent[key % recent.size()];
    if (!known || !known->describes(tensor)) known = std::make_shared<Geometry>(tensor);
    geometry_ = known;
  }

  static Layout from(const py::tuple& fields) {
    Layout layout;
    layout.geometry_ = std::make_shared<Geometry>(Geometry::from(fields));
    return layout;
  }

  static Layout bytes(int64_t count) {
    Geometry flat;
    flat.size = {count};
    flat.stride = {1};
    Layout layout;
    layout.geometry_ = std::make_shared<Geometry>(flat);
    return layout;
  }

  explicit operator bool() const { return bool(geometry_); }
  bool operator==(const Layout& other) const { return *geometry_ == *other.geometry_; }
  const Geometry* operator->() const { return geometry_.get(); }

 private:
  Ptr<const Geometry> geometry_;
};

// Return the parameter that `tensor` is, or is a view of; or nothing.
inline py::object parameter_of(const at::Tensor& tensor) {
  for (const at::TensorBase* candidate : {static_cast<const at::TensorBase*>(&tensor),
                                          tensor.is_view() ? &tensor._base() : nullptr}) {
    PyObject* object =
        candidate ? candidate->unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() : nullptr;
    if (object && py::type::handle_of(object).ptr() != python->tensor.ptr() &&
        py::isinstance(object, python->parameter)) {
      return py::reinterpret_borrow<py::object>(object);
    }
  }
  return {};
}

constexpr size_t kAlignment = 64;  // what every allocator of torch provides; NumPy's may not

inline size_t misalignment(const c10::Storage& storage) {
  return reinterpret_cast<uintptr_t>(storage.data()) % kAlignment;
}

// Kernels split their work by address, so a copy that is aligned otherwise may give other bits.
inline c10::Storage copy_of(const c10::Storage& storage, size_t shift) {
  const int64_t nbytes = storage.nbytes();
  at::Tensor room =
      at::empty({nbytes + int64_t(shift)}, at::device(storage.device()).dtype(at::kByte));
  room.slice(0, shift).copy_(Layout::bytes(nbytes)->on(storage));
  if (!shift) return room.storage();
  auto free = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(static_cast<char*>(room.data_ptr()) + shift, new c10::Storage(room.storage()),
                    free, storage.device());
  return c10::Storage(c10::Storage::use_byte_size_t(), nbytes, std::move(data));
}

inline c10::Storage copy_of(const c10::Storage& storage) {
  return copy_of(storage, misalignment(storage));
}

}  // namespace retape
