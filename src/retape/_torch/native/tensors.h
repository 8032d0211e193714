// Plain tensors, their layouts and their storages, and how these pass to and from Python.
//
// A plain tensor is strided, has memory of its own, and is not wrapped by a subclass or a
// transform. A storage and a layout are all that it takes to make one, so the engine manages no
// other kind.
#pragma once

#include <torch/csrc/python_headers.h>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/flat_hash_map.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "pool.h"

namespace retape {

namespace py = pybind11;
using c10::DispatchKey;
using c10::DispatchKeySet;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

template <class Range, class Item>
bool contains(const Range& range, const Item& item) {
  return std::find(range.begin(), range.end(), item) != range.end();
}

// The Python classes and functions that `configure` was given. They are never freed.
struct Python {
  py::object layout, op, buffer, entry, origin, residence;
  py::object describe, parameter, tensor, module_call;
  py::object is_checkpoint, is_marked, thread_count, version, out_of_memory;
};
inline Python* python = nullptr;

// The dispatch key of the recorder. It is above autograd, has no other use in torch, and costs
// nothing while it is off.
constexpr DispatchKey kRecorderKey = DispatchKey::DeferredInit;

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

inline bool is_plain(const at::Tensor& tensor) {
  const uint64_t other_keys = tensor.key_set().raw_repr() & ~(kPlain | kLazyBits).raw_repr();
  return !other_keys && tensor.has_storage();
}

inline int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Return one more owner of `storage`.
inline c10::Storage owner_of(c10::StorageImpl* storage) {
  return c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
}

inline at::Tensor empty_bytes(int64_t nbytes, c10::Device device) {
  return at::empty({nbytes}, at::device(device).dtype(at::kByte));
}

inline py::object steal(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object or_none(const py::object& object) {
  return object ? object : py::none();
}

inline py::object wrap(const at::Tensor& tensor) {
  return steal(THPVariable_Wrap(tensor));
}

inline const at::Tensor& unwrap(py::handle object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

inline std::vector<at::Tensor> tensors_in(py::iterable objects) {
  std::vector<at::Tensor> tensors;
  for (py::handle object : objects) tensors.push_back(unwrap(object));
  return tensors;
}

template <class T>
T& in_capsule(PyObject* capsule) {
  return *static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Return a capsule that owns `contents`. It is far quicker to make than an object of pybind11's.
template <class T>
py::object capsule_of(T contents) {
  auto destroy = [](PyObject* capsule) { delete &in_capsule<T>(capsule); };
  return steal(PyCapsule_New(new T(std::move(contents)), nullptr, destroy));
}

// Convert `field` to Python. An empty object becomes None.
template <class Field>
py::object to_python(const Field& field) {
  if constexpr (std::is_base_of_v<py::handle, Field>) {
    return or_none(py::reinterpret_borrow<py::object>(field));
  } else {
    return py::cast(field);
  }
}

// Make an instance of a NamedTuple class without running its Python constructor.
template <class... Fields>
py::object named_tuple(const py::object& kind, const Fields&... fields) {
  py::object items[] = {to_python(fields)...};
  auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
  py::object made = steal(type->tp_alloc(type, sizeof...(Fields)));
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

// An owning reference to a storage, or an empty one, that can tell whether it is the last.
struct StorageRef {
  c10::StorageImpl* impl = nullptr;

  StorageRef() = default;
  explicit StorageRef(c10::Storage storage)
      : impl(storage.unsafeGetStorageImpl()), direct_(std::move(storage)) {}

  // The Python object of a storage counts as one owner, however many hold it. So two tapes can hold
  // a storage through it, and neither takes the other for a tensor. It is slow to make.
  static StorageRef through_python(const c10::Storage& storage) {
    StorageRef reference;
    reference.impl = storage.unsafeGetStorageImpl();
    reference.python_ = steal(torch::createPyObject(storage));
    return reference;
  }

  explicit operator bool() const { return impl != nullptr; }
  int64_t nbytes() const { return impl->nbytes(); }
  c10::Storage storage() const { return owner_of(impl); }

  // Whether any tensor views it.
  bool is_used() const {
    const bool has_python_object = impl->pyobj_slot()->load_pyobj() != nullptr;
    const size_t owners_without_tensor = bool(direct_) + has_python_object;
    return c10::raw::intrusive_ptr::use_count(impl) > owners_without_tensor;
  }

 private:
  c10::Storage direct_;
  py::object python_;
};

// How a tensor views its storage: the fields of `Layout` in _core/layout.py.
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

  explicit Geometry(const py::tuple& fields)
      : dtype(reinterpret_cast<THPDtype*>(fields[0].ptr())->scalar_type),
        offset(fields[3].cast<int64_t>()),
        conj(fields[4].cast<bool>()),
        neg(fields[5].cast<bool>()) {
    for (py::handle length : fields[1]) size.push_back(length.cast<int64_t>());
    for (py::handle step : fields[2]) stride.push_back(step.cast<int64_t>());
  }

  py::object to_python() const {
    py::handle type(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
    return named_tuple(python->layout, type, as_tuple(size), as_tuple(stride), offset, conj, neg);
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

  static Layout from(const py::tuple& fields) { return Layout(Geometry(fields)); }

  static Layout bytes(int64_t count) {
    Geometry flat;
    flat.size = {count};
    flat.stride = {1};
    return Layout(flat);
  }

  explicit operator bool() const { return bool(geometry_); }
  const Geometry* operator->() const { return geometry_.get(); }

 private:
  explicit Layout(const Geometry& geometry) : geometry_(std::make_shared<Geometry>(geometry)) {}

  Ptr<const Geometry> geometry_;
};

// Return the Python object of `tensor` if that is a Parameter, or else nothing.
inline py::object as_parameter(const at::TensorBase& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  const bool is_subclass = object && !py::type::handle_of(object).is(python->tensor);
  if (!is_subclass || !py::isinstance(object, python->parameter)) return {};
  return py::reinterpret_borrow<py::object>(object);
}

// Return the parameter that `tensor` is, or is a view of; or nothing.
inline py::object parameter_of(const at::Tensor& tensor) {
  py::object parameter = as_parameter(tensor);
  return parameter || !tensor.is_view() ? parameter : as_parameter(tensor._base());
}

// Return a copy that starts `shift` bytes after an aligned address.
inline c10::Storage shifted_copy(const c10::Storage& storage, size_t shift) {
  const int64_t nbytes = storage.nbytes();
  at::Tensor room = empty_bytes(nbytes + shift, storage.device());
  room.slice(0, shift).copy_(Layout::bytes(nbytes)->on(storage));
  if (!shift) return room.storage();
  auto free = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(static_cast<char*>(room.data_ptr()) + shift, new c10::Storage(room.storage()),
                    free, storage.device());
  return c10::Storage(c10::Storage::use_byte_size_t(), nbytes, std::move(data));
}

// Kernels split their work by address, so a copy that is aligned otherwise may give other bits.
inline c10::Storage copy_of(const c10::Storage& storage) {
  constexpr size_t kAlignment = 64;  // what every allocator of torch provides; NumPy's may not
  return shifted_copy(storage, reinterpret_cast<uintptr_t>(storage.data()) % kAlignment);
}

}  // namespace retape
