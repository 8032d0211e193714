// The modules and weights of a model. A block walks them anew each step, which Python does slowly.
#pragma once

#include "tensors.h"

namespace retape {

class Model {
 public:
  // The names are those of `named_modules`.
  explicit Model(py::handle root) { add(root, py::str("")); }

  // Return the name of the innermost running module of this model, or nothing.
  py::object running_module() const {
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      if (steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw))).is(python->module_call)) {
        auto found = names_.find(self_of(frame).ptr());
        if (found != names_.end()) return found->second;
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return {};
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

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  static py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

  static py::object self_of(py::handle frame) {
    static const py::handle self = interned("self"), locals = interned("f_locals");
#if PY_VERSION_HEX >= 0x030C0000
    return steal(PyFrame_GetVar(reinterpret_cast<PyFrameObject*>(frame.ptr()), self.ptr()));
#else
    return frame.attr(locals)[self];
#endif
  }

  // TorchScript's modules have mappings that are no dictionaries.
  static py::dict entries(py::handle module, py::handle name) {
    py::object mapping = module.attr(name);
    return py::dict(PyDict_Check(mapping.ptr()) ? mapping : mapping.attr("items")());
  }

  void add(py::handle module, const py::str& name) {
    static const py::handle children = interned("_modules"), dot = interned(".");
    static const py::handle kinds[] = {interned("_parameters"), interned("_buffers")};
    if (!names_.emplace(module.ptr(), name).second) return;
    for (py::handle kind : kinds) {
      for (auto [key, weight] : entries(module, kind)) {
        if (THPVariable_Check(weight.ptr()))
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
