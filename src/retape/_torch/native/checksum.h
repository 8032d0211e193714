// A hash of host memory that depends on the value and the position of every byte.
//
// It is NH (Black et al. 1999, "UMAC"): a sum of products of keyed 32-bit words, which compilers
// vectorise. Each block of 1 KiB is summed so, and the sums are chained in order.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include <array>
#include <cstring>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define RETAPE_VECTORISED __attribute__((target_clones("avx2", "default"), optimize("O3")))
#else
#define RETAPE_VECTORISED
#endif

namespace retape {

// The finaliser of SplitMix64, applied to the state and one more word.
constexpr uint64_t mix(uint64_t state, uint64_t word) {
  uint64_t z = (state ^ word) + 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

constexpr size_t kBlockWords = 128;
constexpr size_t kPieceBytes = 256 * 1024;  // what one thread takes at a time

alignas(64) inline constexpr auto kKeys = [] {
  std::array<uint64_t, kBlockWords> keys{};
  for (size_t i = 0; i < kBlockWords; ++i) keys[i] = mix(0, i);
  return keys;
}();

RETAPE_VECTORISED static uint64_t hash_piece(const char* data, size_t nbytes) {
  uint64_t state = nbytes;
  for (size_t words = nbytes / 8; words;) {
    const size_t count = words < kBlockWords ? words : kBlockWords;
    uint64_t sum = 0;
    for (size_t i = 0; i < count; ++i) {
      uint64_t word;
      std::memcpy(&word, data + 8 * i, 8);
      const uint64_t keyed = word ^ kKeys[i];
      // Adding the word keeps it in the sum when its other half makes the product zero.
      sum += uint64_t(uint32_t(keyed)) * (keyed >> 32) + word;
    }
    state = mix(state, sum);
    data += 8 * count;
    words -= count;
  }
  uint64_t rest = 0;
  if (nbytes % 8) std::memcpy(&rest, data, nbytes % 8);
  return mix(state, rest);
}

inline uint64_t hash_memory(const void* memory, size_t nbytes) {
  const char* data = static_cast<const char*>(memory);
  if (nbytes <= kPieceBytes) return hash_piece(data, nbytes);
  const int64_t pieces = (nbytes + kPieceBytes - 1) / kPieceBytes;
  at::TensorBase hashes = at::detail::empty_cpu({pieces}, at::kLong);
  auto* first = static_cast<uint64_t*>(hashes.data_ptr());
  // The iterator runs on torch's threads. at::parallel_for would need OpenMP in this build.
  auto iterator = at::TensorIteratorConfig()
                      .check_all_same_dtype(false)
                      .resize_outputs(false)
                      .add_output(hashes)
                      .build();
  iterator.for_each(
      [&](char** at, const int64_t*, int64_t count) {
        auto* out = reinterpret_cast<uint64_t*>(at[0]);
        for (int64_t i = 0; i < count; ++i) {
          const size_t start = (out - first + i) * kPieceBytes;
          out[i] = hash_piece(data + start, std::min(kPieceBytes, nbytes - start));
        }
      },
      /*grain_size=*/2);
  return hash_piece(reinterpret_cast<const char*>(first), 8 * pieces);
}

}  // namespace retape
