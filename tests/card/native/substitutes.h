// Kernels that CUDA has and the CPU lacks, or that the CPU's cannot stand in for.
#pragma once

#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>

#include "attention.h"

namespace card {

// The CPU's kernel takes no generator, and would draw from the CPU's own.
inline Stack dropout(const Arguments& arguments, RandomState state) {
  const Tensor input = arguments.tensor("input");
  const bool trains = arguments["train"].toOptional<bool>().value_or(true);
  const double kept = trains ? 1 - arguments["p"].toDouble() : 1;
  const Tensor mask = at::empty_like(input, c10::kBool).bernoulli_(kept, state.on_cpu());
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

inline Tensor with_bias(const Arguments& arguments, const std::string& side) {
  const Tensor gates = arguments.tensor(side + "_gates");
  const Tensor bias = arguments.tensor(side + "_bias");
  return bias.defined() ? gates + bias : gates;
}

inline Tensor sigmoid_slope(const Tensor& result) {
  return result * (1 - result);
}

inline Tensor tanh_slope(const Tensor& result) {
  return 1 - result.square();
}

inline Tensor bias_gradient(const Arguments& arguments, const Tensor& grad_gates) {
  return arguments["has_bias"].toBool() ? grad_gates.sum(0) : Tensor();
}

inline Stack lstm_cell(const Arguments& arguments, RandomState) {
  const auto gates = (with_bias(arguments, "input") + with_bias(arguments, "hidden")).chunk(4, 1);
  const Tensor input = gates[0].sigmoid(), forget = gates[1].sigmoid();
  const Tensor candidate = gates[2].tanh(), output = gates[3].sigmoid();
  const Tensor cell = forget * arguments.tensor("cx") + input * candidate;
  return {output * cell.tanh(), cell, at::cat({input, forget, candidate, output}, 1)};
}

inline Stack lstm_cell_backward(const Arguments& arguments, RandomState) {
  const auto gates = arguments.tensor("workspace").chunk(4, 1);
  const Tensor &input = gates[0], &forget = gates[1], &candidate = gates[2], &output = gates[3];
  const Tensor squashed = arguments.tensor("cy").tanh();
  auto or_zeros = [&](const Tensor& grad) {
    return grad.defined() ? grad : squashed.new_zeros(squashed.sizes());
  };
  const Tensor grad_hidden = or_zeros(arguments.tensor("grad_hy"));
  const Tensor grad_cell =
      or_zeros(arguments.tensor("grad_cy")) + grad_hidden * output * tanh_slope(squashed);
  const Tensor grad_gates = at::cat(
      {grad_cell * candidate * sigmoid_slope(input),
       grad_cell * arguments.tensor("cx") * sigmoid_slope(forget),
       grad_cell * input * tanh_slope(candidate), grad_hidden * squashed * sigmoid_slope(output)},
      1);
  return {grad_gates, grad_cell * forget, bias_gradient(arguments, grad_gates)};
}

inline Stack gru_cell(const Arguments& arguments, RandomState) {
  const auto input = with_bias(arguments, "input").chunk(3, 1);
  const auto hidden = with_bias(arguments, "hidden").chunk(3, 1);
  const Tensor state = arguments.tensor("hx");
  const Tensor reset = (input[0] + hidden[0]).sigmoid(), update = (input[1] + hidden[1]).sigmoid();
  const Tensor candidate = (input[2] + reset * hidden[2]).tanh();
  return {candidate + update * (state - candidate),
          at::cat({reset, update, candidate, state, hidden[2]}, 1)};
}

inline Stack gru_cell_backward(const Arguments& arguments, RandomState) {
  const auto saved = arguments.tensor("workspace").chunk(5, 1);
  const Tensor &reset = saved[0], &update = saved[1], &candidate = saved[2], &state = saved[3];
  const Tensor grad = arguments.tensor("grad_hy");
  const Tensor grad_candidate = grad * (1 - update) * tanh_slope(candidate);
  const Tensor grad_update = grad * (state - candidate) * sigmoid_slope(update);
  const Tensor grad_reset = grad_candidate * saved[4] * sigmoid_slope(reset);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_candidate}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_candidate * reset}, 1);
  return {grad_input, grad_hidden, grad * update, bias_gradient(arguments, grad_input),
          bias_gradient(arguments, grad_hidden)};
}

// The CPU's kernels refuse half_to_float.
inline Tensor softmax_input(const Arguments& arguments) {
  const Tensor input = arguments.tensor("self");
  return arguments["half_to_float"].toBool() ? input.to(c10::kFloat) : input;
}

inline Stack softmax(const Arguments& arguments, RandomState) {
  return {softmax_input(arguments).softmax(arguments["dim"].toInt())};
}

inline Stack log_softmax(const Arguments& arguments, RandomState) {
  return {softmax_input(arguments).log_softmax(arguments["dim"].toInt())};
}

template <auto kernel>
Stack softmax_backward(const Arguments& arguments, RandomState) {
  const Tensor output = arguments.tensor("output");
  const Tensor grad = kernel(arguments.tensor("grad_output"), output, arguments["dim"].toInt(),
                             output.scalar_type());
  return {grad.to(arguments["input_dtype"].toScalarType())};
}

using Substitute = Stack (*)(const Arguments&, RandomState);

inline Substitute substitute_for(const c10::OperatorName& name) {
  static const std::map<std::string, Substitute> all{
      {"aten::native_dropout", dropout},
      {"aten::_softmax", softmax},
      {"aten::_log_softmax", log_softmax},
      {"aten::_softmax_backward_data", softmax_backward<at::_softmax_backward_data>},
      {"aten::_log_softmax_backward_data", softmax_backward<at::_log_softmax_backward_data>},
      {"aten::_thnn_fused_lstm_cell", lstm_cell},
      {"aten::_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
      {"aten::_thnn_fused_gru_cell", gru_cell},
      {"aten::_thnn_fused_gru_cell_backward", gru_cell_backward},
      {"aten::_scaled_dot_product_flash_attention", attention::forward},
      {"aten::_scaled_dot_product_flash_attention_backward", attention::backward},
      {"aten::_scaled_dot_product_efficient_attention", attention::forward},
      {"aten::_scaled_dot_product_efficient_attention_backward", attention::backward},
      {"aten::_scaled_dot_product_fused_attention_overrideable", attention::forward},
      {"aten::_scaled_dot_product_fused_attention_overrideable_backward", attention::backward},
  };
  const auto found = all.find(name.name);
  return found != all.end() && name.overload_name.empty() ? found->second : nullptr;
}

}  // namespace card
