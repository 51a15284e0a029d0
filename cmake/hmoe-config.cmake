# find_package(hmoe [COMPONENTS mpi ucx cuda nccl c compiled compiled_cuda]) defines hmoe::hmoe, hmoe::compiled, and
# hmoe::NAME for each component.

include(CMakeFindDependencyMacro)
include("${CMAKE_CURRENT_LIST_DIR}/hmoe-versions.cmake")
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/hmoe-hmoe-target.cmake")
set(hmoe_hmoe_FOUND TRUE)

if("mpi" IN_LIST hmoe_FIND_COMPONENTS)
  find_package(MPI QUIET COMPONENTS CXX)
  set(hmoe_mpi_FOUND ${MPI_CXX_FOUND})
endif()
if(hmoe_FIND_COMPONENTS MATCHES "cuda|nccl")
  find_package(CUDAToolkit ${hmoe_least_cuda} QUIET)
  set(hmoe_cuda_FOUND ${CUDAToolkit_FOUND})
endif()
list(PREPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
if("ucx" IN_LIST hmoe_FIND_COMPONENTS)
  find_package(UCX ${hmoe_least_ucx} MODULE QUIET)
  set(hmoe_ucx_FOUND ${UCX_FOUND})
endif()
if("nccl" IN_LIST hmoe_FIND_COMPONENTS AND hmoe_cuda_FOUND)
  find_package(NCCL ${hmoe_least_nccl} MODULE QUIET)
  set(hmoe_nccl_FOUND ${NCCL_FOUND})
endif()
list(POP_FRONT CMAKE_MODULE_PATH)

foreach(hmoe_component mpi ucx cuda nccl)
  if(hmoe_${hmoe_component}_FOUND)
    include("${CMAKE_CURRENT_LIST_DIR}/hmoe-${hmoe_component}-target.cmake")
  endif()
endforeach()

if("c" IN_LIST hmoe_FIND_COMPONENTS AND EXISTS "${CMAKE_CURRENT_LIST_DIR}/hmoe-c-target.cmake")
  include("${CMAKE_CURRENT_LIST_DIR}/hmoe-c-target.cmake")
  set(hmoe_c_FOUND TRUE)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/hmoe-compiled.cmake")
get_target_property(hmoe_headers hmoe::hmoe INTERFACE_INCLUDE_DIRECTORIES)
if(CMAKE_CXX_COMPILER_LOADED)
  hmoe_add_compiled(compiled "${hmoe_headers}")
  set(hmoe_compiled_FOUND TRUE)
endif()
if(hmoe_cuda_FOUND AND CMAKE_CUDA_COMPILER_LOADED)
  hmoe_add_compiled(compiled_cuda "${hmoe_headers}")
  set(hmoe_compiled_cuda_FOUND TRUE)
endif()

foreach(hmoe_component IN LISTS hmoe_FIND_COMPONENTS)
  if(hmoe_FIND_REQUIRED_${hmoe_component} AND NOT hmoe_${hmoe_component}_FOUND)
    set(hmoe_FOUND FALSE)
    string(CONCAT hmoe_NOT_FOUND_MESSAGE "The component \"${hmoe_component}\" is not available. "
      "mpi needs MPI (MPI_CXX_COMPILER), ucx needs UCX ${hmoe_least_ucx} or newer (UCX_ROOT), "
      "cuda needs CUDA ${hmoe_least_cuda} or newer (CUDAToolkit_ROOT), "
      "nccl needs CUDA and NCCL ${hmoe_least_nccl} or newer (NCCL_ROOT), c needs HMOE_BUILD_C, "
      "compiled needs nothing, "
      "and compiled_cuda needs cuda, and CUDA among the project's languages. There are no others.")
  endif()
endforeach()
