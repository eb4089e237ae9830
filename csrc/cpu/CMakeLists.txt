# Adds the CPU kernels to `kernels`, once for each instruction set. The baseline is always among
# them. Unless it is one to tune for, it is the portable fallback, which is quick to compile.
include(CheckCXXSourceCompiles)

set(tuned_sets ${BARDIST_INSTRUCTION_SETS})
if(BARDIST_EMULATE_CUDA OR BARDIST_SANITIZE)
  set(tuned_sets "")
elseif(tuned_sets MATCHES "^(host|all)$" AND NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(tuned_sets baseline)
elseif(tuned_sets STREQUAL all OR (tuned_sets STREQUAL host AND CMAKE_CROSSCOMPILING))
  set(tuned_sets baseline avx2 avx512)
elseif(tuned_sets STREQUAL host)
  set(CMAKE_REQUIRED_FLAGS ${gnu_flag_prefix}-march=native)
  check_cxx_source_compiles("int main() { return __AVX2__ + __FMA__; }" host_has_avx2)
  check_cxx_source_compiles(
    "int main() { return __AVX512F__ + __AVX512VL__ + __AVX512BW__ + __AVX512DQ__; }" host_has_avx512)
  set(tuned_sets baseline)
  foreach(name avx2 avx512)
    if(host_has_${name})
      set(tuned_sets ${name})
    endif()
  endforeach()
endif()

set(flags_baseline "")
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Each loop over a batch would get several unrolled copies for its remainder, which doubles the
  # code and its build time and gains nothing. With 16 lanes, the remainder still needs vectors.
  add_compile_options(--param=max-completely-peel-times=2)
  list(APPEND flags_baseline --param=vect-epilogues-nomask=0)
  list(APPEND flags_avx2 --param=vect-epilogues-nomask=0)
  # Copies would go in halves of a vector, and a load of the whole would then stall.
  add_compile_options(-fno-tree-loop-distribute-patterns)
  list(APPEND flags_avx2 -mmove-max=256 -mstore-max=256)
  list(APPEND flags_avx512 -mmove-max=512 -mstore-max=512)
endif()
if(NOT baseline IN_LIST tuned_sets)
  set(flags_baseline ${gnu_flag_prefix}-O1 -DBARDIST_NO_FLATTEN)
  # Without inlining, this warning cannot see the sizes of batches. The tuned builds keep it.
  list(APPEND flags_baseline $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

# Apple's compiler comes without OpenMP, and the kernels then use one thread.
find_package(OpenMP COMPONENTS CXX GLOBAL)
set(openmp $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_link_libraries(kernels PRIVATE ${openmp})

file(GLOB sources CONFIGURE_DEPENDS kernels/*.cpp)
# The baseline comes first, so that the linker keeps its copies of the standard library's functions.
set(all_sets baseline ${tuned_sets})
list(REMOVE_DUPLICATES all_sets)
foreach(name IN LISTS all_sets)
  if(NOT DEFINED flags_${name} AND NOT name STREQUAL baseline)
    message(FATAL_ERROR "BARDIST_INSTRUCTION_SETS has the unknown value '${name}'")
  endif()
  add_library(${name} OBJECT ${sources} reader.cpp run.cpp)
  target_include_directories(${name} PRIVATE . ..)
  target_compile_definitions(${name} PRIVATE BARDIST_TARGET=${name})
  target_compile_options(${name} PRIVATE ${flags_${name}})
  target_link_libraries(${name} PRIVATE ${openmp})
  target_compile_definitions(kernels PRIVATE BARDIST_BUILDS_${name})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endforeach()
