# A folder's tests are the programs hmoe-test-FOLDER-host and hmoe-test-FOLDER-cuda. A file's name says which it is in:
#   NAME_test.cpp         both
#   NAME_host_test.cpp    the host's
#   NAME_cuda_test.cpp    CUDA's
#   NAME_kernel_test.cpp  the host's, and hmoe-test-kernels-cuda, since it has device code of its own
#   NAME_test.cu          hmoe-test-kernels-cuda
# A program's sources are one translation unit for each compiler, since much of the time goes on the headers.

include(header-checks.cmake)

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(WARNING "Leaving out the tests: they need GoogleTest (libgtest-dev).")
  return()
endif()

set(HMOE_TEST_OPTIMIZATION -O0 CACHE STRING "How the tests' own host code is optimised; building takes longer than running")
add_custom_target(hmoe-tests)
add_custom_target(hmoe-gpu-tests)

# nvcc refuses a second -O, so the build type's is removed. Device code is optimised either way.
string(REGEX REPLACE "-O[0-3]" "" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")

# Gives a target its sources and flags. USE is for hmoe_use, and OPTIMIZE replaces HMOE_TEST_OPTIMIZATION.
function(hmoe_set_up_test target executor)
  cmake_parse_arguments(PARSE_ARGV 2 test "" OPTIMIZE "SOURCES;USE;LINK")
  set(for_nvcc "")
  if(executor STREQUAL "cuda")
    set(pattern "(\\.cu|_kernel_test\\.cpp|scale_rows\\.cpp)$")
    if("HEADER_ONLY" IN_LIST test_USE)
      set(pattern .)
    endif()
    set(for_nvcc ${test_SOURCES})
    list(FILTER for_nvcc INCLUDE REGEX ${pattern})
    list(FILTER test_SOURCES EXCLUDE REGEX ${pattern})
    list(APPEND test_USE CUDA NCCL)
  endif()
  if(test_SOURCES)
    hmoe_unit(unit ${target}.cpp ${test_SOURCES})
    target_sources(${target} PRIVATE ${unit})
  endif()
  if(for_nvcc)
    hmoe_unit(unit ${target}.cu ${for_nvcc})
    target_sources(${target} PRIVATE ${unit})
  endif()
  if(NOT test_OPTIMIZE)
    set(test_OPTIMIZE ${HMOE_TEST_OPTIMIZATION})
  endif()

  hmoe_use(${target} ${test_USE})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE HMOE_TEST_CUDA=$<STREQUAL:${executor},cuda>)
  target_link_libraries(${target} PRIVATE ${test_LINK} GTest::gtest)
  target_compile_options(${target} PRIVATE -UNDEBUG
    $<$<COMPILE_LANGUAGE:CXX>:${test_OPTIMIZE}> $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
endfunction()

add_library(hmoe_test_support_host STATIC)
hmoe_set_up_test(hmoe_test_support_host host SOURCES support/scale_rows.cpp LINK GTest::gtest_main)
if(hmoe_has_CUDA)
  add_library(hmoe_test_support_cuda STATIC)
  hmoe_set_up_test(hmoe_test_support_cuda cuda SOURCES support/scale_rows.cpp support/gpu_main.cpp)
endif()

# hmoe_add_test_program(NAME host|cuda ...) takes the further arguments of hmoe_set_up_test.
function(hmoe_add_test_program name executor)
  add_executable(hmoe-test-${name})
  hmoe_set_up_test(hmoe-test-${name} ${executor} ${ARGN} LINK hmoe_test_support_${executor})
  add_dependencies(hmoe-tests hmoe-test-${name})
  if(executor STREQUAL "cuda")
    add_dependencies(hmoe-gpu-tests hmoe-test-${name})
  endif()
endfunction()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp */*_test.cu)
list(TRANSFORM sources REPLACE "/.*" "" OUTPUT_VARIABLE layers)
list(REMOVE_DUPLICATES layers)
list(REMOVE_ITEM layers long mpi nccl package ucx)

foreach(layer IN LISTS layers)
  set(libraries "")
  if(layer STREQUAL "bench")
    if(NOT TARGET hmoe_tool)
      continue()
    endif()
    set(libraries hmoe_replay_files)
  elseif(layer STREQUAL "c")
    if(NOT TARGET hmoe_c)
      continue()
    endif()
    set(libraries hmoe::c)
  endif()

  file(GLOB host_sources ${layer}/*_test.cpp)
  list(FILTER host_sources EXCLUDE REGEX "_cuda_test\\.cpp$")
  if(host_sources)
    hmoe_add_test_program(${layer}-host host SOURCES ${host_sources} LINK ${libraries})
    hmoe_add_run(${layer}.host LABELS host unit COMMAND $<TARGET_FILE:hmoe-test-${layer}-host>)
  endif()

  file(GLOB cuda_sources ${layer}/*_test.cpp)
  list(FILTER cuda_sources EXCLUDE REGEX "_(host|kernel)_test\\.cpp$")
  if(cuda_sources AND hmoe_has_CUDA)
    hmoe_add_test_program(${layer}-cuda cuda SOURCES ${cuda_sources} LINK ${libraries})
    hmoe_add_run(${layer}.cuda LABELS cuda unit COMMAND $<TARGET_FILE:hmoe-test-${layer}-cuda>)
  endif()
endforeach()

# It is the longest, so it starts first.
set_tests_properties(faults.host PROPERTIES COST 100)

# nvcc is slow to read the headers, so all the tests that need it are one program.
if(hmoe_has_CUDA)
  file(GLOB sources */*_kernel_test.cpp */*_test.cu)
  hmoe_add_test_program(kernels-cuda cuda SOURCES ${sources})
  hmoe_add_run(kernels.cuda LABELS cuda unit COMMAND $<TARGET_FILE:hmoe-test-kernels-cuda>)
endif()

# The kernels from the headers alone, for the tests' GPUs. On a simulator those lack the hardware's conversions, which
# hmoe::compiled_cuda has. It takes a minute to compile, so it is built only by name.
if(hmoe_has_CUDA)
  add_executable(hmoe-test-header-only-cuda EXCLUDE_FROM_ALL)
  hmoe_set_up_test(hmoe-test-header-only-cuda cuda USE HEADER_ONLY
    SOURCES dispatch/formats_test.cpp dispatch/layer_test.cpp support/gpu_main.cpp)
endif()

# Sets `sources` to a folder's, with its test of the C API if that is built.
set(c_api $<TARGET_NAME_IF_EXISTS:hmoe_c>)
function(hmoe_sources_of_transport folder)
  file(GLOB found CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT TARGET hmoe_c)
    list(FILTER found EXCLUDE REGEX "/c_api\\.cpp$")
  endif()
  set(sources ${found} PARENT_SCOPE)
endfunction()

hmoe_sources_of_transport(mpi)
if(sources AND hmoe_has_MPI)
  hmoe_add_test_program(mpi host SOURCES ${sources} USE MPI LINK ${c_api})
  foreach(ranks 1 2 3 5)
    hmoe_add_run(mpi.${ranks} LABELS host unit RANKS ${ranks} COMMAND $<TARGET_FILE:hmoe-test-mpi>)
  endforeach()
endif()

file(GLOB sources CONFIGURE_DEPENDS ucx/*.cpp)
if(sources AND hmoe_has_UCX)
  hmoe_add_test_program(ucx host SOURCES ${sources} USE UCX)
  hmoe_add_run(ucx LABELS host unit COMMAND $<TARGET_FILE:hmoe-test-ucx>)
endif()

hmoe_sources_of_transport(nccl)
if(sources AND hmoe_has_MPI AND hmoe_has_NCCL)
  hmoe_add_test_program(nccl cuda SOURCES ${sources} USE MPI LINK ${c_api})
  hmoe_add_run(nccl.4 LABELS cuda unit RANKS 4 COMMAND $<TARGET_FILE:hmoe-test-nccl>)
  # Only a simulated GPU heeds the setting.
  hmoe_add_run(nccl.no-peer-access LABELS cuda unit RANKS 4
    COMMAND $<TARGET_FILE:hmoe-test-nccl> --gtest_filter=*OneNode*)
  set_tests_properties(nccl.no-peer-access PROPERTIES ENVIRONMENT CUDASIM_PEER_ACCESS=0)
endif()

# These move gigabytes, which a sanitizer would make too slow and too large.
file(GLOB sources CONFIGURE_DEPENDS long/*.cpp)
if(sources AND NOT HMOE_SANITIZE)
  hmoe_add_test_program(long host SOURCES ${sources} OPTIMIZE -O2)
  hmoe_add_run(long LABELS host long COMMAND $<TARGET_FILE:hmoe-test-long>)
  set_tests_properties(long PROPERTIES PROCESSORS 2)
endif()

# These wait out a deadline for each loss, and so take minutes.
set(slow --gtest_also_run_disabled_tests --gtest_filter=*DISABLED_*)
hmoe_add_run(failover.host LABELS failover THOROUGH COMMAND $<TARGET_FILE:hmoe-test-faults-host> ${slow})
if(hmoe_has_CUDA)
  # A process plays its losses one at a time, so each of the five tests gets its own.
  foreach(shard RANGE 4)
    hmoe_add_run(failover.cuda.${shard} LABELS failover THOROUGH COMMAND
      ${CMAKE_COMMAND} -E env GTEST_TOTAL_SHARDS=5 GTEST_SHARD_INDEX=${shard} $<TARGET_FILE:hmoe-test-faults-cuda> ${slow})
    set_tests_properties(failover.cuda.${shard} PROPERTIES TIMEOUT 1800)
  endforeach()
endif()
if(TARGET hmoe-test-nccl)
  hmoe_add_run(failover.nccl LABELS failover THOROUGH RANKS 4 COMMAND $<TARGET_FILE:hmoe-test-nccl> ${slow})
endif()

find_package(Python3 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/CTestCustom.cmake CONTENT
    [=[set(CTEST_CUSTOM_POST_TEST [["@Python3_EXECUTABLE@" "@PROJECT_SOURCE_DIR@/cmake/skipped_tests.py" .]])]=] @ONLY)
endif()

# The tools are tested from outside, by scripts that need only Python's standard library.
file(GLOB scripts CONFIGURE_DEPENDS bench/test_*.py)
if(Python3_FOUND AND TARGET hmoe_tool AND NOT HMOE_SANITIZE)
  foreach(script IN LISTS scripts)
    cmake_path(GET script STEM name)
    string(REPLACE "test_" "tools." name ${name})
    hmoe_add_run(${name} LABELS host tools
      COMMAND ${PROJECT_SOURCE_DIR}/cmake/mpi-env ${Python3_EXECUTABLE} ${script} --verbose)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT
      "HMOE_BIN=${PROJECT_BINARY_DIR}/bin;HMOE_UCX=$<BOOL:${hmoe_has_UCX}>;HMOE_MPIEXEC=$<$<BOOL:${hmoe_has_MPI}>:${MPIEXEC_EXECUTABLE}>")
  endforeach()
endif()

if(HMOE_INSTALL AND NOT HMOE_SANITIZE)
  include(package/tests.cmake)
endif()
