// Fused attention, with the signatures and layouts of CUDA's kernels and the plain formula inside.
#pragma once

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "generators.h"
#include "tensors.h"

namespace card::attention {

// The main conditions of aten/src/ATen/native/transformers/cuda/sdp_utils.cpp.
inline int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
                      const std::optional<Tensor>& mask, double, bool is_causal,
                      std::optional<double>, bool) {
  const auto& context = at::globalContext();
  auto is_plain = [&](const Tensor& tensor) {
    return tensor.dim() == 4 && tensor.numel() && tensor.stride(3) == 1 &&
           tensor.size(0) == query.size(0) && tensor.scalar_type() != c10::kDouble;
  };
  if (!is_plain(query) || !is_plain(key) || !is_plain(value)) return int(at::SDPBackend::math);

  const bool suits_flash = query.itemsize() == 2 && !mask && query.size(3) == value.size(3) &&
                           (!is_causal || query.size(2) == key.size(2));
  if (suits_flash && context.userEnabledFlashSDP()) return int(at::SDPBackend::flash_attention);
  const bool is_aligned = query.size(3) * query.itemsize() % 16 == 0;
  if (is_aligned && query.size(1) == key.size(1) && context.userEnabledMemEfficientSDP()) {
    return int(at::SDPBackend::efficient_attention);
  }
  // Other accelerators' kernels go by this name. Here a test has to ask for it alone.
  if (!context.userEnabledMathSDP() && context.userEnabledOverrideableSDP()) {
    return int(at::SDPBackend::overrideable);
  }
  return int(at::SDPBackend::math);
}

// What forward and backward share, in float32 and with a key and a value for each head.
struct Problem {
  Tensor query, key, value, scores;
  double scale, dropout;

  explicit Problem(const Arguments& arguments)
      : query(arguments.tensor("query").to(c10::kFloat)),
        key(for_each_head(arguments.tensor("key"))),
        value(for_each_head(arguments.tensor("value"))),
        scale(arguments["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(3)))),
        dropout(arguments["dropout_p"].toDouble()) {
    scores = query.matmul(key.mT()).mul_(scale);
    const Tensor bias = arguments.tensor("attn_bias");
    if (bias.defined()) scores.add_(bias);
    if (arguments["is_causal"].toBool()) {
      const Tensor all = scores.new_ones({query.size(2), key.size(2)}, c10::kBool);
      scores.masked_fill_(all.triu(1), -INFINITY);
    }
  }

  Tensor for_each_head(const Tensor& shared) const {
    return shared.to(c10::kFloat).repeat_interleave(query.size(1) / shared.size(1), 1);
  }

  Tensor weights(const Tensor& log_sum_exp) const {
    return scores.sub(log_sum_exp.narrow(2, 0, query.size(2)).unsqueeze(3)).exp_();
  }

  Tensor kept(RandomState state) const {
    if (dropout == 0) return scores.new_ones({});
    return scores.new_empty(scores.sizes()).bernoulli_(1 - dropout, state.on_cpu()) / (1 - dropout);
  }
};

// The kernels store batch, position, head and feature in that order.
inline Tensor in_kernel_layout(const Tensor& result, c10::ScalarType dtype) {
  const auto sizes = result.sizes();
  return at::empty({sizes[0], sizes[2], sizes[1], sizes[3]}, dtype).transpose(1, 2).copy_(result);
}

inline Stack forward(const Arguments& arguments, RandomState state) {
  const Problem problem(arguments);
  // A row that is masked throughout gives zeros.
  const Tensor log_sum_exp = problem.scores.logsumexp(3).nan_to_num(NAN, INFINITY, 0);
  const Tensor weights = problem.weights(log_sum_exp) * problem.kept(state);
  const auto dtype = arguments.tensor("query").scalar_type();
  const Tensor out = in_kernel_layout(weights.matmul(problem.value), dtype);
  if (problem.dropout == 0) state = {0, 0};
  const Tensor seed = at::scalar_tensor(int64_t(state.seed), c10::kLong);
  const Tensor offset = at::scalar_tensor(int64_t(state.offset), c10::kLong);
  const int64_t length = problem.query.size(2);

  const IValue wants_log_sum_exp = arguments["compute_log_sumexp"];
  if (wants_log_sum_exp.isNone()) {
    const Tensor none, debug_mask = out.new_empty({0});
    return {out, log_sum_exp, none, none, length, problem.key.size(2), seed, offset, debug_mask};
  }
  // The memory-efficient kernel pads to a multiple of 32.
  const int64_t padded_length = wants_log_sum_exp.toBool() ? (length + 31) / 32 * 32 : 0;
  const Tensor padded = log_sum_exp.new_full({out.size(0), out.size(1), padded_length}, INFINITY);
  if (padded_length) padded.narrow(2, 0, length).copy_(log_sum_exp);
  return {out, padded, seed, offset};
}

inline Stack backward(const Arguments& arguments, RandomState) {
  const Problem problem(arguments);
  const RandomState state{uint64_t(arguments.tensor("philox_seed").item<int64_t>()),
                          uint64_t(arguments.tensor("philox_offset").item<int64_t>())};
  const Tensor grad = arguments.values[0].toTensor().to(c10::kFloat);
  const Tensor weights = problem.weights(arguments.tensor("logsumexp"));
  const Tensor kept = problem.kept(state);
  const Tensor row_sums = (grad * arguments.tensor("out")).sum(3, /*keepdim=*/true);
  const Tensor grad_scores = weights * (grad.matmul(problem.value.mT()) * kept - row_sums);

  auto gradient_of = [&](const char* name, const Tensor& for_each_head) {
    const Tensor input = arguments.tensor(name);
    const Tensor summed = for_each_head.unflatten(1, {input.size(1), -1}).sum(2);
    return in_kernel_layout(summed, input.scalar_type());
  };
  Stack results{gradient_of("query", grad_scores.matmul(problem.key) * problem.scale),
                gradient_of("key", grad_scores.mT().matmul(problem.query) * problem.scale),
                gradient_of("value", (weights * kept).mT().matmul(grad))};
  const IValue wanted = arguments["grad_input_mask"];
  if (!wanted.isNone()) {
    const Tensor bias = arguments.tensor("attn_bias");
    const bool wants_bias = bias.defined() && wanted.toBoolList().get(3);
    results.push_back(wants_bias ? grad_scores.sum_to_size(bias.sizes()).to(bias.dtype())
                                 : Tensor());
  }
  return results;
}

}  // namespace card::attention
