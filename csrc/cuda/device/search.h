// Looks up and searches a row's masses; see cpu/device/search.h.
#pragma once

#include "core/row.h"

namespace bardist::BARDIST_TARGET {

template <class T>
BARDIST_FN void load_masses(const Row<T>& row, const int (&k)[1], T (&out)[1], int) {
  out[0] = row.mass(k[0]);
}

template <class T>
BARDIST_FN void search_masses(const Row<T>& row, T (&target)[1], const int (&from_above)[1],
                              int (&k)[1], int count) {
  row.masses.search(target, from_above, k, count, 0);
}

}  // namespace bardist::BARDIST_TARGET
