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
  int64_t stride = 1, ticks = 0;

  void add(int64_t nbytes, bool in_backward) {
    if (ticks % stride == 0) {
      points.emplace_back(nbytes, in_backward);
      if (points.size() > kPoints) {
        for (size_t i = 0; i < kPoints / 2; ++i) {
          points[i] = std::max(points[2 * i], points[2 * i + 1]);
        }
        points[kPoints / 2] = points.back();
        points.resize(kPoints / 2 + 1);
        stride *= 2, ticks = 0;
      }
    } else if (nbytes > points.back().first) {
      points.back() = {nbytes, in_backward};
    }
    ++ticks;
  }
};

}  // namespace retape
