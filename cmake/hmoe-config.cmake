# find_package(hmoe [COMPONENTS mpi cuda nccl]) defines hmoe::hmoe, and hmoe::NAME for each component.

include(CMakeFindDependencyMacro)
include("${CMAKE_CURRENT_LIST_DIR}/hmoe-versions.cmake")
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/hmoe-hmoe-target.cmake")
set(hmoe_hmoe_FOUND TRUE)

if("mpi" IN_LIST hmoe_FIND_COMPONENTS)
  find_package(MPI QUIET COMPONENTS CXX)
  set(hmoe_mpi_FOUND ${MPI_CXX_FOUND})
endif()
if("cuda" IN_LIST hmoe_FIND_COMPONENTS OR "nccl" IN_LIST hmoe_FIND_COMPONENTS)
  find_package(CUDAToolkit ${hmoe_least_cuda} QUIET)
  set(hmoe_cuda_FOUND ${CUDAToolkit_FOUND})
endif()
if("nccl" IN_LIST hmoe_FIND_COMPONENTS AND hmoe_cuda_FOUND)
  list(PREPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
  find_package(NCCL ${hmoe_least_nccl} MODULE QUIET)
  list(POP_FRONT CMAKE_MODULE_PATH)
  set(hmoe_nccl_FOUND ${NCCL_FOUND})
endif()

foreach(hmoe_component mpi cuda nccl)
  if(hmoe_${hmoe_component}_FOUND)
    include("${CMAKE_CURRENT_LIST_DIR}/hmoe-${hmoe_component}-target.cmake")
  endif()
endforeach()

foreach(hmoe_component IN LISTS hmoe_FIND_COMPONENTS)
  if(hmoe_FIND_REQUIRED_${hmoe_component} AND NOT hmoe_${hmoe_component}_FOUND)
    set(hmoe_FOUND FALSE)
    string(CONCAT hmoe_NOT_FOUND_MESSAGE "The component \"${hmoe_component}\" is not available. "
      "mpi needs MPI (MPI_CXX_COMPILER), cuda needs CUDA ${hmoe_least_cuda} or newer (CUDAToolkit_ROOT), "
      "and nccl needs CUDA and NCCL ${hmoe_least_nccl} or newer (NCCL_ROOT). There are no others.")
  endif()
endforeach()
