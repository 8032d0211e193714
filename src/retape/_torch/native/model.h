// The modules and weights of a model. A block walks them anew each step, which Python does slowly.
#pragma once

#include "tensors.h"

#if PY_VERSION_HEX >> 16 == 0x030B
#include <internal/pycore_frame.h>
#endif

namespace retape {

class Model {
 public:
  // The names are those of `named_modules`.
  explicit Model(py::handle root) { add(root, py::str("")); }

  // Return the name of the innermost running module of this model, or nothing.
  py::object running_module() const {
    py::object name;
    find_module_call([&](PyObject* module) {
      if (auto found = names_.find(module); found != names_.end()) name = found->second;
      return bool(name);
    });
    return name;
  }

  // Return the parameters and buffers that are still alive. A shared one comes more than once.
  std::vector<at::Tensor> weights() const {
    std::vector<at::Tensor> alive;
    alive.reserve(weights_.size());
    for (const auto& weak : weights_) {
      if (auto weight = weak.lock()) alive.emplace_back(std::move(weight));
    }
    return alive;
  }

  // Return the weights that are not plain, and the first on each device.
  std::vector<at::Tensor> unusual_weights() const {
    std::vector<at::Tensor> found;
    std::vector<c10::Device> devices;
    for (const at::Tensor& weight : weights()) {
      const bool is_first = !contains(devices, weight.device());
      if (is_first) devices.push_back(weight.device());
      if (is_first || !is_plain(weight)) found.push_back(weight);
    }
    return found;
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  static py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

  // Calls `test` with each module that is running on this thread, innermost first, until it holds.
  template <class Test>
  static void find_module_call(Test test) {
#if PY_VERSION_HEX >> 16 == 0x030B
    // In Python 3.11, the public way to read one local builds a dictionary of them all.
    auto* frame = PyThreadState_Get()->cframe->current_frame;
    for (; frame; frame = frame->previous) {
      if (reinterpret_cast<PyObject*>(frame->f_code) != python->module_call.ptr()) continue;
      PyObject* self = frame->localsplus[0];
      if (test(self && PyCell_Check(self) ? PyCell_GET(self) : self)) return;
    }
#else
    static const py::handle self = interned("self");
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      if (steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw))).is(python->module_call)) {
#if PY_VERSION_HEX >= 0x030C0000
        if (test(steal(PyFrame_GetVar(raw, self.ptr())).ptr())) return;
#else
        if (test(py::object(frame.attr("f_locals")[self]).ptr())) return;
#endif
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
#endif
  }

  // TorchScript's modules have mappings that are no dictionaries.
  static py::dict entries(py::handle module, py::handle name) {
    py::object mapping = steal(PyObject_GenericGetAttr(module.ptr(), name.ptr()));
    return py::dict(PyDict_Check(mapping.ptr()) ? mapping : mapping.attr("items")());
  }

  void add(py::handle module, const py::str& name) {
    static const py::handle children = interned("_modules"), dot = interned(".");
    static const py::handle kinds[] = {interned("_parameters"), interned("_buffers")};
    if (!names_.emplace(module.ptr(), name).second) return;
    for (py::handle kind : kinds) {
      for (auto [key, weight] : entries(module, kind)) {
        if (!THPVariable_Check(weight.ptr())) continue;
        weights_.emplace_back(unwrap(weight).getIntrusivePtr());
      }
    }
    py::object prefix;
    for (auto [key, child] : entries(module, children)) {
      if (!prefix) prefix = py::len(name) ? name + dot : py::object(name);
      if (!child.is_none()) add(child, prefix + key);
    }
  }

  ska::flat_hash_map<PyObject*, py::object> names_;
  std::vector<WeakTensor> weights_;
};

}  // namespace retape
