# Adds the CUDA kernels to `kernels`.
file(GLOB sources CONFIGURE_DEPENDS *.cu kernels/*.cu)
add_library(cuda_kernels STATIC ${sources})
target_include_directories(cuda_kernels PRIVATE . ..)
# The second flag lets device code call std::bit_cast.
target_compile_options(cuda_kernels PRIVATE --fmad=false --expt-relaxed-constexpr
                                            -Wno-deprecated-gpu-targets)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(cuda_kernels PRIVATE BARDIST_TARGET=cuda
                           INTERFACE BARDIST_CUDA_ARCHITECTURES="${architectures}")
target_link_libraries(kernels PUBLIC cuda_kernels)
