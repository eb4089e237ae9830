// The outputs of a team's loops: an array, or a gradient in the dtype of the logits.
#pragma once

#include <cuda_runtime.h>

#include "core/memory.h"

namespace bardist::BARDIST_TARGET {

// The one address where a GPU converts float32 gradients to half precision. The dtype is the same
// for all threads, so its branch costs little, and each loop that stores a gradient is compiled
// once.
struct FloatGradient {
  void* data;
  Dtype dtype;

  struct Reference {
    void* data;
    Dtype dtype;
    int k;

    __device__ void operator=(float value) const {
      dispatch_logit_type<float>(dtype, data, [&](auto* array) {
        array[k] = std::remove_pointer_t<decltype(array)>(value);
      });
    }
  };

  __device__ int get_item_size() const { return dtype == Dtype::float32 ? 4 : 2; }
  __device__ Reference operator[](int k) const { return {data, dtype, k}; }
  __device__ FloatGradient operator+(int64_t count) const {
    return {static_cast<char*>(data) + count * get_item_size(), dtype};
  }
};

// Whether `store_quad` may write to it.
template <class T>
__device__ bool is_aligned(const T* array) {
  return reinterpret_cast<uintptr_t>(array) % alignof(Pack<T>) == 0;
}

__device__ inline bool is_aligned(FloatGradient out) {
  return (reinterpret_cast<uintptr_t>(out.data) & (4 * out.get_item_size() - 1)) == 0;
}

// Stores the items [k, k + 4), where k is a multiple of 4.
template <class T>
__device__ void store_quad(T* array, int k, const Pack<T>& values) {
  *reinterpret_cast<Pack<T>*>(array + k) = values;
}

__device__ inline void store_quad(FloatGradient out, int k, const Pack<float>& values) {
  const auto store_as = [&]<class Stored>(Stored* array) {
    const auto [a, b, c, d] = values.item;
    store_quad(array, k, Pack<Stored>{Stored(a), Stored(b), Stored(c), Stored(d)});
  };
  if (out.dtype == Dtype::float32) return store_as(static_cast<float*>(out.data));
  if (out.dtype == Dtype::float16) return store_as(static_cast<Float16*>(out.data));
  store_as(static_cast<BFloat16*>(out.data));
}

}  // namespace bardist::BARDIST_TARGET
