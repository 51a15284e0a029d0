# What our own tools, examples and tests share. None of it reaches a project that uses hmoe.

set(HMOE_SANITIZE "" CACHE STRING "Sanitizers for host code: address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(hmoe_has_CUDA)
  hmoe_enable_cuda()
endif()
set(hmoe_gpu_flags ${hmoe_test_gpu_flags})

# ThreadSanitizer cannot see the locks inside OpenMP's runtime.
if(NOT HMOE_SANITIZE MATCHES "thread")
  find_package(OpenMP QUIET COMPONENTS CXX)
endif()

# Any nvcc warning is an error: it only warns when device code calls host code, and then drops the call.
add_library(hmoe_checks INTERFACE)
target_compile_options(hmoe_checks INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wpedantic>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
target_link_libraries(hmoe_compiled PRIVATE hmoe_checks)
if(hmoe_has_CUDA)
  hmoe_add_compiled(compiled_cuda ${PROJECT_SOURCE_DIR}/kernels)
  target_link_libraries(hmoe_compiled_cuda PRIVATE hmoe_checks)
  target_compile_options(hmoe_compiled_cuda PRIVATE -lineinfo ${hmoe_product_gpu_flags})
endif()

add_library(hmoe_program INTERFACE)
target_link_libraries(hmoe_program INTERFACE hmoe::hmoe hmoe_checks)
if(OpenMP_CXX_FOUND)
  target_link_libraries(hmoe_program INTERFACE OpenMP::OpenMP_CXX)
  target_compile_options(hmoe_program INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fopenmp>)
endif()
if(HMOE_SANITIZE)
  if(hmoe_has_CUDA)
    message(FATAL_ERROR "HMOE_SANITIZE covers host code only: add -DHMOE_WITH_CUDA=OFF.")
  endif()
  target_compile_options(hmoe_checks INTERFACE -fsanitize=${HMOE_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(hmoe_checks INTERFACE -fsanitize=${HMOE_SANITIZE})
endif()

# Links the named backends (MPI, UCX, CUDA, NCCL) that were found, and defines each HMOE_WITH_ macro as 0 or 1.
# The target links the compiled libraries, unless HEADER_ONLY is among the names. CUDA sources get the calling folder's
# hmoe_gpu_flags.
function(hmoe_use target)
  target_link_libraries(${target} PRIVATE hmoe_program)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${hmoe_gpu_flags}>")
  if(NOT "HEADER_ONLY" IN_LIST ARGN)
    target_link_libraries(${target} PRIVATE hmoe::compiled)
    if("CUDA" IN_LIST ARGN AND hmoe_has_CUDA)
      target_link_libraries(${target} PRIVATE hmoe::compiled_cuda)
    endif()
  endif()
  foreach(backend MPI UCX CUDA NCCL)
    if(backend IN_LIST ARGN AND hmoe_has_${backend})
      string(TOLOWER ${backend} component)
      target_link_libraries(${target} PRIVATE hmoe::${component})
      target_compile_definitions(${target} PRIVATE HMOE_WITH_${backend}=1)
    else()
      target_compile_definitions(${target} PRIVATE HMOE_WITH_${backend}=0)
    endif()
  endforeach()
endfunction()

# Writes a source file in the build folder that includes the given files, and sets `result` to its path.
function(hmoe_unit result name)
  set(text "")
  foreach(file IN LISTS ARGN)
    string(APPEND text "#include \"${file}\"\n")
  endforeach()
  file(CONFIGURE OUTPUT ${name} CONTENT "${text}" @ONLY)
  set(${result} ${CMAKE_CURRENT_BINARY_DIR}/${name} PARENT_SCOPE)
endfunction()

# hmoe_add_run(NAME LABELS label... [RANKS n] [THOROUGH] COMMAND word...) adds a test, under mpirun if RANKS is given.
# A THOROUGH one runs only under `ctest -C thorough`.
function(hmoe_add_run name)
  cmake_parse_arguments(PARSE_ARGV 1 run THOROUGH RANKS "LABELS;COMMAND")
  set(launcher ${CMAKE_CROSSCOMPILING_EMULATOR})
  if(run_RANKS)
    set(launcher ${PROJECT_SOURCE_DIR}/cmake/mpi-env ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${run_RANKS})
    list(APPEND run_LABELS mpi)
  endif()
  set(only "")
  if(run_THOROUGH)
    set(only CONFIGURATIONS thorough)
  endif()
  add_test(NAME ${name} ${only} COMMAND ${launcher} ${run_COMMAND})
  # Status 125 means that there is no GPU. The usual 77 is how a GPU simulator reports a failure.
  set_tests_properties(${name} PROPERTIES LABELS "${run_LABELS}" SKIP_RETURN_CODE 125 TIMEOUT 600)
  if(HMOE_SANITIZE) # ThreadSanitizer makes the tests about ten times as slow
    set_tests_properties(${name} PROPERTIES TIMEOUT 1800)
  endif()
  if(run_RANKS AND HMOE_SANITIZE)
    # Open MPI leaks from modules that it has unloaded, which no suppression can name.
    set_tests_properties(${name} PROPERTIES ENVIRONMENT LSAN_OPTIONS=detect_leaks=0)
  endif()
endfunction()
