#include "core/targets.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

void bardist::prefer_huge_pages([[maybe_unused]] void* array, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 1 << 21;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(array);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}
