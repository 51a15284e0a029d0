# For builds that compile hmoe's own CUDA sources: which nvcc, and for which GPUs.

set(HMOE_GPU_CODE auto CACHE STRING "The GPUs to compile for, unless CMAKE_CUDA_ARCHITECTURES names them")
set(hmoe_gpu_codes auto common local simulated)
set_property(CACHE HMOE_GPU_CODE PROPERTY STRINGS ${hmoe_gpu_codes})
if(NOT HMOE_GPU_CODE IN_LIST hmoe_gpu_codes)
  message(FATAL_ERROR "HMOE_GPU_CODE is ${HMOE_GPU_CODE}; it must be auto, common, local or simulated.")
endif()

# Sets `result` to why nvcc cannot compile hmoe, or to nothing. enable_language(CUDA) would instead end the whole
# configuration. The nvcc that is asked for need not be the toolkit's, and it may refuse the host's compiler.
function(hmoe_nvcc_trouble result header)
  separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  elseif(NOT nvcc)
    set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  if(DEFINED ENV{CUDAHOSTCXX})
    list(APPEND flags "-ccbin=$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  execute_process(COMMAND ${nvcc} ${flags} -std=c++20 -x cu -E -include ${header} /dev/null
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE complaint ERROR_STRIP_TRAILING_WHITESPACE)
  set(${result} "" PARENT_SCOPE)
  if(NOT status EQUAL 0)
    set(${result} "${nvcc} failed (${status}): ${complaint}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to nvcc's flags for a value of HMOE_GPU_CODE, or for `oldest`. A driver compiles PTX for any later GPU, but
# only if the driver is as new as nvcc, so real code is better.
function(hmoe_choose_gpu_flags result code)
  # The oldest architecture that hmoe runs on, and the first with the hardware's bfloat16 and FP8 conversions.
  set(oldest 75)
  set(bfloat16 80)
  set(fp8 89)

  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  set(present "")
  if(code MATCHES "auto|local")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      RESULT_VARIABLE status OUTPUT_VARIABLE listed ERROR_QUIET TIMEOUT 60)
    if(status EQUAL 0)
      string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${listed}")
      list(TRANSFORM present REPLACE "\\." "")
    endif()
  endif()

  set(flags "")
  foreach(gpu IN LISTS present)
    if(gpu IN_LIST known AND gpu GREATER_EQUAL oldest)
      list(APPEND flags arch=compute_${gpu},code=sm_${gpu})
    elseif(gpu GREATER fp8)
      list(APPEND flags arch=compute_${fp8},code=compute_${fp8})
      # Code for the first GPU of a generation runs on the later ones.
      string(REGEX REPLACE ".$" "0" first ${gpu})
      if(first IN_LIST known)
        list(APPEND flags arch=compute_${fp8},code=sm_${first})
      endif()
    endif()
  endforeach()

  if(code STREQUAL "simulated")
    set(flags arch=compute_${fp8},code=compute_${fp8})
  elseif(flags OR code MATCHES "local|oldest")
    list(APPEND flags arch=compute_${oldest},code=compute_${oldest})
  else()
    # Making PTX takes five times as long as making a GPU's code from it, and the kernels use nothing newer than
    # FP8's conversions. So one PTX serves Ada, Hopper and both kinds of Blackwell.
    set(flags arch=compute_${oldest},code=sm_${oldest} arch=compute_${bfloat16},code=sm_${bfloat16})
    foreach(gpu 89 90 100 120)
      if(gpu IN_LIST known)
        list(APPEND flags arch=compute_${fp8},code=sm_${gpu})
      endif()
    endforeach()
    list(APPEND flags arch=compute_${fp8},code=compute_${fp8})
  endif()
  list(REMOVE_DUPLICATES flags)
  list(TRANSFORM flags PREPEND --generate-code=)
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

# Enables CUDA, and sets hmoe_product_gpu_flags for what users run, and hmoe_test_gpu_flags for tests and examples.
# Both are empty if the user has named the architectures.
macro(hmoe_enable_cuda)
  if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  set(hmoe_chooses_gpus FALSE)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(hmoe_chooses_gpus TRUE)
    set(CMAKE_CUDA_ARCHITECTURES OFF)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)

  if(hmoe_chooses_gpus)
    hmoe_choose_gpu_flags(hmoe_product_gpu_flags ${HMOE_GPU_CODE})
    # Tests run where they are built, so they are spared other machines' GPUs. On a simulator they take the paths
    # without the hardware's conversions, while the tools take those with.
    string(REPLACE auto local hmoe_test_gpu_code ${HMOE_GPU_CODE})
    string(REPLACE simulated oldest hmoe_test_gpu_code ${hmoe_test_gpu_code})
    hmoe_choose_gpu_flags(hmoe_test_gpu_flags ${hmoe_test_gpu_code})
    string(REGEX REPLACE "--generate-code=arch=compute_[0-9]+,code=" " " hmoe_gpus "${hmoe_product_gpu_flags}")
    message(STATUS "hmoe: GPU code for" ${hmoe_gpus})
  endif()
endmacro()
