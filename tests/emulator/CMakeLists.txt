# Adds the CUDA sources to `kernels`, compiled by GCC for the emulator and its checks.
file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/kernels/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)
set_source_files_properties(${cuda_sources} ${host_sources} faults.cu PROPERTIES LANGUAGE CXX)
add_library(emulated_kernels OBJECT ${cuda_sources} faults.cu)
target_include_directories(emulated_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/csrc
                                                    ${PROJECT_SOURCE_DIR}/csrc/cuda)
target_compile_definitions(emulated_kernels PRIVATE BARDIST_TARGET=cuda BARDIST_NO_FLATTEN)
target_compile_options(emulated_kernels PRIVATE
  # The sanitizers only instrument the code: memory.cpp replaces their libraries.
  -fsanitize=thread,alignment -fno-sanitize-recover=alignment
  --param=tsan-instrument-func-entry-exit=0
  # A barrier is known by its return addresses, so no call may be duplicated or become a jump.
  -O1 -g1 -fno-omit-frame-pointer -fno-thread-jumps -fno-tree-ch -fno-shrink-wrap
  # nvcc's pragmas mean nothing here, and it lets a vector type alias its elements.
  -Wno-unknown-pragmas -fno-strict-aliasing
  # Instrumented code misleads this warning, which the other builds keep.
  -Wno-maybe-uninitialized)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(emulated_kernels PRIVATE -mfma)  # to round as a GPU does
endif()

set(run_symbol _ZN7bardist4cuda3runERKNS_4CallERKNS_6LaunchE)  # bardist::cuda::run
add_library(emulator OBJECT calls.cpp memory.cpp runtime.cpp source_lines.cpp threads.cpp
                            ${host_sources})
target_include_directories(emulator PRIVATE . ${PROJECT_SOURCE_DIR}/csrc
                                            ${PROJECT_SOURCE_DIR}/csrc/cuda)
target_compile_definitions(emulator PRIVATE BARDIST_TARGET=cuda RUN_SYMBOL="${run_symbol}")
target_compile_options(emulator PRIVATE -O2 -fno-omit-frame-pointer)

# The emulator comes first, so that the linker keeps its uninstrumented copies of inline functions.
target_sources(kernels INTERFACE $<TARGET_OBJECTS:emulator> $<TARGET_OBJECTS:emulated_kernels>)
target_compile_definitions(kernels PUBLIC BARDIST_CUDA_ARCHITECTURES="emulated")
target_link_libraries(kernels INTERFACE ${CMAKE_DL_LIBS})
target_link_options(kernels INTERFACE LINKER:--wrap=${run_symbol})
