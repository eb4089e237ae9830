// Checks each load and store of a kernel against the last accesses to the same place.
#include "order.h"

namespace bardist::cuda {
float4 shared_memory[emulator::kMaxSharedBytes / sizeof(float4)];
}

// The linker's bounds of this library's code and initialised data, where constants are.
extern "C" const char __ehdr_start[], _edata[];

namespace emulator {
namespace {

constexpr int kSeveralWarps = 255;

// The last write to a few bytes, and those reads since that no later read is known to follow.
// The reads share the latest one's time, which can only make the check stricter.
struct Cell {
  Time write_time, read_time;
  uint32_t write_location, read_location;  // return addresses, from the start of the library
  unsigned read_lanes;
  uint8_t read_warp, writer;
};

struct Array {
  const char* name;
  uintptr_t start;
  size_t bytes;
  Usage usage;
  int cell_shift = 2;  // cells start at 4 bytes, and split at the first narrower access
  std::vector<Cell> cells = std::vector<Cell>(usage == Usage::input ? 0 : (bytes + 3) / 4);

  bool contains(uintptr_t address, size_t count) const {
    return address - start < bytes && count <= bytes - (address - start);
  }

  void split_cells() {
    std::vector<Cell> halves(2 * cells.size());
    for (size_t i = 0; i < halves.size(); ++i) halves[i] = cells[i / 2];
    cells = std::move(halves);
    --cell_shift;
  }

  std::string describe(uintptr_t address) const {
    return "byte " + std::to_string(intptr_t(address - start)) + " of the " + name + " (" +
           std::to_string(bytes) + " bytes)";
  }
};

Array shared{"shared memory", 0, 0, Usage::scratch}, parameters{"parameters", 0, 0, Usage::input};
std::vector<Array> arrays;

[[noreturn]] __attribute__((noinline)) void fail_at(const char* fault, const Array& array,
                                                    uintptr_t address) {
  fail(fault + (" " + array.describe(address)));
}

[[noreturn]] __attribute__((noinline)) void fail_race(const char* kind, const Array& array,
                                                      uintptr_t address, Time time, int thread,
                                                      uint32_t location) {
  const std::string other = order.in_earlier_block(time) ? "another block"
                            : thread >= kMaxThreads      ? "several warps"
                                                         : "thread " + std::to_string(thread);
  fail("race: " + (kind + (" by " + other)) + " at " + array.describe(address),
       __ehdr_start + location);
}

[[noreturn]] __attribute__((noinline)) void fail_bounds(uintptr_t address) {
  const auto distance = [&](const Array& array) {
    return std::min(array.start - address, address - array.start - array.bytes + 16);
  };
  const Array* nearest = &shared;
  for (const Array& array : arrays) {
    if (distance(array) < distance(*nearest)) nearest = &array;
  }
  fail_at("out of bounds: nearest is", *nearest, address);
}

template <bool kWrite>
inline void check_cells(Array& array, uintptr_t address, size_t bytes, const void* caller) {
  const size_t offset = address - array.start;
  while ((offset | bytes) & ((1 << array.cell_shift) - 1)) array.split_cells();
  const uint32_t location = uint32_t(static_cast<const char*>(caller) - __ehdr_start);
  const int warp = current / kWarp;
  // Each block has shared memory of its own, so what earlier blocks did there does not count.
  const Time creation_time = &array == &shared ? order.block_start : 1;
  Cell* const first = &array.cells[offset >> array.cell_shift];
  for (Cell* cell = first; cell < first + (bytes >> array.cell_shift); ++cell) {
    if (cell->write_time < creation_time) {
      const bool may_be_padding = cell > first && bytes > sizeof(float4);
      if (!kWrite && array.usage != Usage::update && !may_be_padding) {
        fail_at("read of unwritten", array, address);
      }
    } else if (order.unordered(cell->writer / kWarp, 1u << cell->writer % kWarp,
                               cell->write_time)) {
      fail_race(kWrite ? "write after a write" : "read after a write", array, address,
                cell->write_time, cell->writer, cell->write_location);
    }
    const unsigned readers =
        cell->read_time < creation_time
            ? 0
            : order.unordered(cell->read_warp, cell->read_lanes, cell->read_time);
    if constexpr (kWrite) {
      if (readers) {
        fail_race("write after a read", array, address, cell->read_time,
                  cell->read_warp * kWarp + __builtin_ctz(readers), cell->read_location);
      }
      *cell = {order.now, 0, location, 0, 0, 0, uint8_t(current)};
    } else if (!readers || !order.in_earlier_block(cell->read_time)) {
      cell->read_warp = uint8_t(readers && cell->read_warp != warp ? kSeveralWarps : warp);
      cell->read_lanes = readers | 1u << current % kWarp;
      cell->read_time = order.now;
      if (!readers) cell->read_location = location;
    }
  }
}

Array* find_array(uintptr_t address, size_t bytes) {
  if (shared.contains(address, bytes)) return &shared;
  for (Array& array : arrays) {
    if (array.contains(address, bytes)) return &array;
  }
  return parameters.contains(address, bytes) ? &parameters : nullptr;
}

template <bool kWrite>
__attribute__((noinline)) void check_access(uintptr_t address, size_t bytes, const void* caller) {
  if (!in_kernel() || bytes == 0) return;
  Array* const array = find_array(address, bytes);
  if (!array) {
    const bool is_constant = uintptr_t(__ehdr_start) <= address && address < uintptr_t(_edata);
    if (kWrite || !is_constant) fail_bounds(address);
  } else if (array->usage != Usage::input) {
    check_cells<kWrite>(*array, address, bytes, caller);
  } else if (kWrite) {
    fail_at("write to an input:", *array, address);
  }
}

template <bool kWrite>
__attribute__((always_inline)) inline void access(const void* address, size_t bytes) {
  if (uintptr_t(address) - stack_start < kStackBytes) return;
  check_access<kWrite>(uintptr_t(address), bytes, __builtin_return_address(0));
}

}  // namespace

void forget_arrays() {
  arrays.clear();
  order = {};
}

void declare_array(const char* name, const void* data, size_t bytes, Usage usage) {
  if (data) arrays.push_back({name, uintptr_t(data), bytes, usage});
}

void declare_grid(const Grid& grid) {
  shared = {shared.name, uintptr_t(bardist::cuda::shared_memory), grid.shared_bytes, shared.usage};
  parameters = {parameters.name, uintptr_t(grid.parameters), grid.parameter_bytes,
                parameters.usage};
}

std::string find_unwritten_output() {
  for (const Array& array : arrays) {
    for (size_t byte = 0; array.usage == Usage::output && byte < array.bytes; ++byte) {
      if (array.cells[byte >> array.cell_shift].write_time) continue;
      return "nothing wrote " + array.describe(array.start + byte);
    }
  }
  return {};
}

// The read-only cache is not coherent with the grid's own writes, barrier or not.
void check_read_only(const void* pointer, size_t bytes) {
  const uintptr_t address = uintptr_t(pointer);
  const Array* const array = find_array(address, bytes);
  if (array == &shared || array == &parameters || address - stack_start < kStackBytes) {
    fail("__ldg outside global memory");
  }
  if (!array || array->usage == Usage::input) return;
  if (array->cells[(address - array->start) >> array->cell_shift].write_time >= order.grid_start) {
    fail_at("__ldg of what this grid wrote:", *array, address);
  }
}

}  // namespace emulator

// What the compiler's instrumentation calls, in place of the sanitizers' own libraries.
extern "C" {
using emulator::access;

#define EMULATOR_HOOKS(bytes)                                               \
  void __tsan_read##bytes(void* address) { access<false>(address, bytes); } \
  void __tsan_write##bytes(void* address) { access<true>(address, bytes); }
EMULATOR_HOOKS(1)
EMULATOR_HOOKS(2)
EMULATOR_HOOKS(4)
EMULATOR_HOOKS(8)
EMULATOR_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { access<false>(address, bytes); }
void __tsan_write_range(void* address, size_t bytes) { access<true>(address, bytes); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { emulator::fail("misaligned access"); }

void* checked_memcpy(void* to, const void* from, size_t bytes) {
  access<false>(from, bytes);
  access<true>(to, bytes);
  return std::memcpy(to, from, bytes);
}
}
