// A figure over the course of a step, in a bounded number of points. Each keeps the highest sample
// of its stretch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace retape {

struct Timeline {
  static constexpr size_t kPoints = 512;
  std::vector<std::pair<int64_t, bool>> points;

  void add(int64_t nbytes, bool in_backward) {
    if (samples_ % samples_per_point_ == 0) {
      points.emplace_back(nbytes, in_backward);
      if (points.size() > kPoints) halve();
    } else if (nbytes > points.back().first) {
      points.back() = {nbytes, in_backward};
    }
    ++samples_;
  }

 private:
  void halve() {
    for (size_t i = 0; i < kPoints / 2; ++i) points[i] = std::max(points[2 * i], points[2 * i + 1]);
    points[kPoints / 2] = points.back();
    points.resize(kPoints / 2 + 1);
    samples_per_point_ *= 2;
    samples_ = 0;
  }

  int64_t samples_ = 0, samples_per_point_ = 1;
};

}  // namespace retape
