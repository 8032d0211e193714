// The kinds of computation that a recipe can have.
//
// A computation holds none of its inputs. It is given their storages each time that it runs, and
// must then give the bits of the original call, whatever the state of the thread that runs it.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/ones_like.h>

#include "graph.h"
#include "operators.h"
#include "random.h"

namespace retape {

inline Storages storages_of(Arguments results) {
  if (results.size() == 1 && results[0].isList()) results = results[0].toListRef();
  Storages storages;
  for (const auto& result : results) {
    const bool has_storage = result.isTensor() && result.toTensor().has_storage();
    storages.push_back(has_storage ? result.toTensor().storage() : c10::Storage());
  }
  return storages;
}

inline at::Generator generator_of(const Operator& op, Arguments arguments, c10::Device device) {
  return op.names_generator(arguments) ? arguments[op.generator].toGenerator()
                                       : default_generator(device);
}

// Return the arguments of a call for the overload of `op` that takes a generator.
inline torch::jit::Stack with_generator(const Operator& op, Arguments arguments,
                                        const at::Generator& generator) {
  torch::jit::Stack stack;
  for (const auto& argument : op.with_generator->schema().arguments()) {
    const bool is_generator = argument.name() == "generator";
    stack.push_back(is_generator ? generator : arguments[op.place_of(argument.name().c_str())]);
  }
  return stack;
}

// One operator call, with its tensors taken out. It was recorded below autocast, so any casts are
// recipes of their own.
struct OperatorCall final : Computation {
  struct Slot {
    int argument, item;  // the second is the place in a list, or -1
    int parent;          // or -1 if only the tensor's shape is read
    Layout layout;
    c10::Device device;
  };

  const Operator& op;
  const c10::OperatorHandle handle;
  torch::jit::Stack arguments;
  c10::SmallVector<Slot, 2> slots;
  const caffe2::TypeMeta default_dtype = c10::get_default_dtype();
  std::unique_ptr<GeneratorState> draw;  // from before the call, if that drew random numbers
  std::unique_ptr<Ambient> ambient;      // for a custom operator

  OperatorCall(const Operator& described, const c10::OperatorHandle& called, Arguments given)
      : op(described), handle(called), arguments(given.vec()) {}

  // Set a tensor among `stack`, without changing a list that `stack` shares with the caller.
  // `copied` is the argument whose list was copied last.
  static void put(torch::jit::Stack& stack, int argument, int item, at::Tensor tensor,
                  int& copied) {
    if (item < 0) {
      stack[argument] = tensor.defined() ? c10::IValue(std::move(tensor)) : c10::IValue();
      return;
    }
    if (std::exchange(copied, argument) != argument) {
      stack[argument] = stack[argument].toList().copy();
    }
    stack[argument].toList().set(item, std::move(tensor));
  }

  int64_t flops(const Layout& result) const {
    using Product = Operator::Product;
    if (op.product == Product::kNone) return 0;
    const auto& left = slots[slots.size() > 1 ? slots.size() - 2 : 0].layout->size;
    if (op.product == Product::kMatmul) return 2 * result->numel() * left.back();
    if (op.product == Product::kSummedMatmul) return 2 * result->numel() * left.back() * left[0];
    if (op.product == Product::kConvolution) {
      const bool transposed = arguments[6].toBool();
      const auto filter = c10::IntArrayRef(slots[1].layout->size).slice(1);
      return 2 * (transposed ? slots[0].layout : result)->numel() * c10::multiply_integers(filter);
    }
    const auto &query = slots[0].layout->size, &key = slots[1].layout->size;
    const int64_t rows = c10::multiply_integers(query.begin(), query.end() - 1);
    return 2 * rows * key[key.size() - 2] * (query.back() + slots[2].layout->size.back());
  }

  Storages run(const Recipe&, const Storages& inputs) const override {
    py::gil_scoped_release unlocked;
    torch::jit::Stack stack = arguments;
    int copied = -1;
    for (const auto& [argument, item, parent, layout, device] : slots) {
      at::Tensor tensor = parent >= 0 ? layout->on(inputs[parent])
                                      : at::empty_strided(layout->size, layout->stride,
                                                          at::device(device).dtype(layout->dtype));
      put(stack, argument, item, std::move(tensor), copied);
    }
    if (ambient) {
      // Through autograd, since a library may have put a part of the work in that kernel.
      Ambient::Guard restored(*ambient);
      c10::AutoGradMode no_grad(false);
      handle.callBoxed(stack);
      return storages_of(stack);
    }
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    DefaultDtypeGuard dtype(default_dtype);
    // Without gradients, the fused LSTM takes its inference kernel, which has no workspace.
    c10::AutoGradMode grad(op.special == Operator::Special::kRecurrence);
    if (draw && op.with_generator) {
      stack = with_generator(op, stack, draw->generator());
      op.with_generator->callBoxed(stack);
    } else {
      std::optional<RewoundGenerator> rewound;
      if (draw) rewound.emplace(*draw);
      handle.callBoxed(stack);
    }
    return storages_of(stack);
  }
};

// Batch norm's output from the statistics that it saved, without measuring them again.
//
// In training and in evaluation the CPU kernel computes `x * scale + shift`, with `scale = invstd *
// weight`. Evaluating with that scale as the weight, and unit variance, is the same arithmetic.
struct Normalization final : Computation {
  // Of the input, the weight, the bias, the mean and the inverse deviation: the parent, the view.
  c10::SmallVector<std::pair<int, Layout>, 5> views;

  Storages run(const Recipe&, const Storages& inputs) const override {
    py::gil_scoped_release unlocked;
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    auto read = [&](int i) { return views[i].second->on(inputs[views[i].first]); };
    const at::Tensor mean = read(3);
    const auto results = at::native_batch_norm(read(0), read(4) * read(1), read(2), mean,
                                               at::ones_like(mean), false, 0, 0);
    return {std::get<0>(results).storage()};
  }
};

// A region or an inverse: an `Action` of saved/store.
struct PythonAction final : Computation {
  Ptr<Ambient> ambient;

  Storages run(const Recipe& recipe, const Storages& inputs) const override {
    py::dict given;
    for (size_t i = 0; i < inputs.size(); ++i) {
      given[py::int_(recipe.parents[i]->id)] = inputs[i];
    }
    std::optional<Ambient::Guard> restored;
    if (ambient) restored.emplace(*ambient);
    Storages outputs;
    for (py::handle made : recipe.action(given)) {
      const bool has_storage = THPVariable_Check(made.ptr()) && unwrap(made).has_storage();
      outputs.push_back(has_storage ? unwrap(made).storage() : c10::Storage());
    }
    return outputs;
  }
};

inline Ptr<Recipe> recipe_for(const Ptr<Ledger>& ledger, py::object action, Ptr<Ambient> ambient) {
  auto recipe = make_pooled<Recipe>(ledger, action.attr("name"));
  for (py::handle item : action.attr("views")) {
    const auto view = py::reinterpret_borrow<py::tuple>(item);
    recipe->add_input(view[0].cast<Ptr<Value>>(), Layout::from(view[1]));
  }
  auto computation = std::make_shared<PythonAction>();
  computation->ambient = std::move(ambient);
  recipe->computation = std::move(computation);
  recipe->action = action;
  recipe->exact = action.attr("exact").cast<bool>();
  recipe->overwrites = action.attr("overwrites").cast<Value*>();
  std::tie(recipe->flops, recipe->bytes_read, recipe->bytes_written) =
      action.attr("work").cast<std::tuple<int64_t, int64_t, int64_t>>();
  recipe->depth += recipe->flops ? 100 : 1;
  recipe->no_grad_depth = 0;
  ledger->add_to_fingerprint(py::hash(recipe->name), recipe->flops);
  return recipe;
}

}  // namespace retape
