cmake_minimum_required(VERSION 3.26)
project(bardist LANGUAGES CXX)

set(BARDIST_INSTRUCTION_SETS host CACHE STRING
    "The instruction sets to tune for: host, all, or a list of baseline, avx2 and avx512")
option(BARDIST_CUDA "Compile the CUDA kernels for the GPUs that are present or requested" ON)
option(BARDIST_EMULATE_CUDA "Run the CUDA kernels on the CPU, for testing" OFF)
option(BARDIST_SANITIZE "Compile with AddressSanitizer and UBSan" OFF)
option(BARDIST_PYTHON "Build the Python module" ON)
option(BARDIST_BENCHMARKS "Build the C++ microbenchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# The first flag keeps results independent of inlining. The others change no result; they let
# branches and square roots vectorise.
set(maths_flags -ffp-contract=off -fno-trapping-math -fno-math-errno)
if(MSVC)
  # The kernels use GNU extensions, so Windows needs clang-cl.
  set(gnu_flag_prefix /clang:)
  list(TRANSFORM maths_flags PREPEND ${gnu_flag_prefix})
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endif()
# Conditions are joined with `&` and `|` on purpose, so that they do not branch.
set(clang_flags -Wno-pass-failed -Wno-bitwise-instead-of-logical)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${maths_flags}>"
                    "$<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:${clang_flags}>")
if(BARDIST_SANITIZE)
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
                      -g1 -march=native)  # the fallback, with the host's vector width
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(kernels STATIC csrc/cpu/huge_pages.cpp csrc/cpu/instruction_sets.cpp)
target_include_directories(kernels PUBLIC csrc)
add_subdirectory(csrc/cpu)
if(BARDIST_EMULATE_CUDA)
  add_subdirectory(tests/emulator)
elseif(BARDIST_CUDA)
  include(csrc/cuda/architectures.cmake)
  if(cuda_architectures)
    set(CMAKE_CUDA_ARCHITECTURES ${cuda_architectures})
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    enable_language(CUDA)  # fails the build if nvcc cannot compile for them
    add_subdirectory(csrc/cuda)
  endif()
endif()

if(BARDIST_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)
  target_link_libraries(_C PRIVATE kernels)
  if(LINUX)
    # torch brings a CUDA runtime of its own, which must not meet the static one here.
    target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  install(TARGETS _C DESTINATION bardist)
endif()

if(CMAKE_CROSSCOMPILING AND NOT BARDIST_PYTHON)
  add_executable(cross_runner tests/cross/runner.cpp)
  target_link_libraries(cross_runner PRIVATE kernels)
endif()

if(BARDIST_BENCHMARKS)
  add_subdirectory(bench/micro)
endif()
