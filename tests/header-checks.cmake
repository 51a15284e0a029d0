# The target hmoe-header-checks compiles every header alone, and links a program in which two translation units
# include them all. A header's name says which backends it needs.

file(GLOB_RECURSE headers CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/include/*.hpp ${PROJECT_SOURCE_DIR}/include/*.cuh ${PROJECT_SOURCE_DIR}/kernels/*.cuh)
list(TRANSFORM headers REPLACE "^.*/(include|kernels)/hmoe/" "hmoe/")
if(NOT hmoe_has_MPI)
  list(FILTER headers EXCLUDE REGEX "[/_]mpi[._]")
endif()
if(NOT hmoe_has_UCX)
  list(FILTER headers EXCLUDE REGEX "ucx")
endif()
if(NOT hmoe_has_NCCL)
  list(FILTER headers EXCLUDE REGEX "nccl")
endif()
if(NOT hmoe_has_CUDA)
  list(FILTER headers EXCLUDE REGEX "cuda|\\.cuh$")
endif()

set(units "")
foreach(header IN LISTS headers)
  string(REGEX REPLACE "\\.hpp$" ".cpp" name ${header})
  string(REGEX REPLACE "\\.cuh$" ".cu" name ${name})
  hmoe_unit(unit headers/${name} ${header})
  list(APPEND units ${unit})
endforeach()

if(hmoe_has_CUDA)
  hmoe_unit(unit headers/all.cu ${headers})
  list(APPEND units ${unit})
endif()
list(FILTER headers EXCLUDE REGEX "\\.cuh$")
hmoe_unit(unit headers/all.cpp ${headers})
file(CONFIGURE OUTPUT headers/main.cpp CONTENT "int main() {}\n")

add_executable(hmoe-header-checks EXCLUDE_FROM_ALL ${units} ${unit} ${CMAKE_CURRENT_BINARY_DIR}/headers/main.cpp)
hmoe_use(hmoe-header-checks HEADER_ONLY MPI UCX CUDA NCCL)
set_target_properties(hmoe-header-checks PROPERTIES UNITY_BUILD OFF)
target_compile_options(hmoe-header-checks PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
