// The two 16-bit floats. A GPU converts them with its own instructions, and a CPU with integer
// operations that vectorise on every instruction set.
// Narrowing rounds to the nearest, ties to even, and keeps infinities and NaN. Widening is exact.
#pragma once

#include "core/platform.h"

#ifdef __CUDA_ARCH__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace bardist::BARDIST_TARGET {

// The upper half of a float's bits.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  BARDIST_FN explicit BFloat16(float x) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
    const uint32_t wide = bit_cast<uint32_t>(x);
    // Just under half an ulp, plus the last bit kept, carries exactly when the value rounds up.
    const uint32_t nearest_even = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    bits = uint16_t(x == x ? nearest_even : 0x7FC0);
#endif
  }

  BARDIST_FN explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// IEEE 754 binary16. It has 13 fewer mantissa bits than a float, and an exponent bias 112 lower.
struct Float16 {
  uint16_t bits;

  Float16() = default;
  BARDIST_FN explicit Float16(float x) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(x));
#else
    const float size = min(fabsf(x), 65536.0f);  // which encodes as infinity
    const uint32_t wide = bit_cast<uint32_t>(size);
    const uint32_t normal = (wide - (112u << 23) + 0xFFF + (wide >> 13 & 1)) >> 13;
    // The ulp of 0.5f is 2^-24, the spacing of the subnormals, so this sum rounds to one of them.
    const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t finite = size < 0x1p-14f ? subnormal : normal;
    bits = uint16_t((x == x ? finite : 0x7E00) | (bit_cast<uint32_t>(x) >> 16 & 0x8000));
#endif
  }

  BARDIST_FN explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    // The bits move to a float's positions, and the factor 2^112 corrects the bias, for subnormals
    // too. The highest exponent, that of infinity and NaN, becomes a float's highest.
    const uint32_t size = uint32_t{bits} << 13 & 0x0FFFE000, sign = uint32_t{bits} >> 15 << 31;
    const uint32_t special = size >= 0x0F800000 ? 0x7F800000 : 0;
    return bit_cast<float>(bit_cast<uint32_t>(bit_cast<float>(size) * 0x1p112f) | special | sign);
#endif
  }
};

}  // namespace bardist::BARDIST_TARGET
