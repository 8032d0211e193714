// One bit for each element of a mask in host memory. Unlike tensor operators, this needs no scratch
// memory, at a moment when there is none.
#pragma once

#include "meter.h"
#include "tensors.h"

namespace retape {

// Calls `body` with a zero of the unsigned type that has `itemsize` bytes.
template <class Body>
void with_word(int itemsize, Body body) {
  if (itemsize == 1) return body(uint8_t());
  if (itemsize == 2) return body(uint16_t());
  if (itemsize == 4) return body(uint32_t());
  return body(uint64_t());
}

// Return bytes that hold the two values, and then a bit for each element: whether it is the second.
inline at::Tensor pack_bits(const c10::Storage& storage, int itemsize) {
  const int64_t count = storage.nbytes() / itemsize;
  at::Tensor packed = empty_bytes(2 * itemsize + (count + 7) / 8, at::kCPU);
  if (is_dry_run) return packed;
  with_word(itemsize, [&]<class Word>(Word) {
    const auto* words = static_cast<const Word*>(storage.data());
    const Word first = count ? words[0] : 0;
    const Word* other = std::find_if(words, words + count, [&](Word w) { return w != first; });
    auto* values = static_cast<Word*>(packed.data_ptr());
    values[0] = first;
    values[1] = other == words + count ? first : *other;
    auto* bits = reinterpret_cast<uint8_t*>(values + 2);
    for (int64_t start = 0; start < count; start += 8) {
      uint8_t byte = 0;
      const int width = std::min<int64_t>(8, count - start);
      for (int i = 0; i < width; ++i) byte |= (words[start + i] != first) << i;
      bits[start / 8] = byte;
    }
  });
  return packed;
}

inline c10::Storage unpack_bits(const at::Tensor& packed, int itemsize, int64_t count) {
  at::Tensor result = empty_bytes(count * itemsize, at::kCPU);
  if (is_dry_run) return result.storage();
  with_word(itemsize, [&]<class Word>(Word) {
    const auto* values = static_cast<const Word*>(packed.data_ptr());
    const auto* bits = reinterpret_cast<const uint8_t*>(values + 2);
    auto* words = static_cast<Word*>(result.data_ptr());
    Word rows[16][4];  // the elements that each half of a byte stands for
    for (int half = 0; half < 16; ++half) {
      for (int bit = 0; bit < 4; ++bit) rows[half][bit] = values[(half >> bit) & 1];
    }
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      std::memcpy(words + i, rows[(bits[i / 8] >> (i % 8)) & 15], sizeof(rows[0]));
    }
    for (; i < count; ++i) words[i] = values[(bits[i / 8] >> (i % 8)) & 1];
  });
  return result.storage();
}

}  // namespace retape
