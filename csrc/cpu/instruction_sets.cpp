// Finds the instruction sets of this build that the processor and its operating system support.
#include "core/targets.h"

#if defined(_MSC_VER) && defined(_M_X64)
#include <isa_availability.h>
extern "C" int __isa_available;
#define BARDIST_HAS_AVX2 (__isa_available >= __ISA_AVAILABLE_AVX2)
#define BARDIST_HAS_AVX512 (__isa_available >= __ISA_AVAILABLE_AVX512)
#else
#define BARDIST_HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define BARDIST_HAS_AVX512                                                                        \
  (BARDIST_HAS_AVX2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && \
   __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
#endif

namespace bardist {

std::vector<InstructionSet> list_instruction_sets() {
  std::vector<InstructionSet> usable{{"baseline", baseline::run}};
#ifdef BARDIST_BUILDS_avx2
  if (BARDIST_HAS_AVX2) usable.push_back({"avx2", avx2::run});
#endif
#ifdef BARDIST_BUILDS_avx512
  if (BARDIST_HAS_AVX512) usable.push_back({"avx512", avx512::run});
#endif
  return usable;
}

}  // namespace bardist
