# The five public targets. All are defined, so that an installed package serves backends that the installing
# machine lacked, but only those that work here get their hmoe:: name.

foreach(component hmoe mpi ucx cuda nccl)
  add_library(hmoe_${component} INTERFACE)
  set_target_properties(hmoe_${component} PROPERTIES EXPORT_NAME ${component})
  string(TOUPPER ${component} backend)
  if(component STREQUAL "hmoe" OR hmoe_has_${backend})
    add_library(hmoe::${component} ALIAS hmoe_${component})
  endif()
endforeach()

target_include_directories(hmoe_hmoe INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(hmoe_hmoe INTERFACE cxx_std_20)
# Before glibc 2.34, shm_open is in librt.
target_link_libraries(hmoe_hmoe INTERFACE Threads::Threads $<$<PLATFORM_ID:Linux>:rt>)
# A flag, because CMake before 3.25.2 rejects the feature cuda_std_20.
target_compile_options(hmoe_hmoe INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)

target_link_libraries(hmoe_mpi INTERFACE hmoe_hmoe MPI::MPI_CXX)
target_compile_definitions(hmoe_mpi INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

target_link_libraries(hmoe_ucx INTERFACE hmoe_hmoe UCX::UCX)

# The shared runtime, unless the user's target asks for the static one.
set(hmoe_wants_static $<STREQUAL:$<UPPER_CASE:$<TARGET_PROPERTY:CUDA_RUNTIME_LIBRARY>>,STATIC>)
target_include_directories(hmoe_cuda INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels>)
target_link_libraries(hmoe_cuda INTERFACE hmoe_hmoe $<IF:${hmoe_wants_static},CUDA::cudart_static,CUDA::cudart>)
# NVTX calls dlopen, which is in libdl before glibc 2.34.
target_link_libraries(hmoe_cuda INTERFACE ${CMAKE_DL_LIBS})

target_link_libraries(hmoe_nccl INTERFACE hmoe_cuda NCCL::NCCL)
