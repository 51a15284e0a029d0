# The optional static libraries hmoe::compiled and hmoe::compiled_cuda. They are built in the user's project, with its
# compiler, its build type and its GPUs, and only if something links them.

# hmoe_add_compiled(compiled|compiled_cuda FOLDER) defines one from the sources under FOLDER, a root of the headers.
function(hmoe_add_compiled component folder)
  set(target hmoe_${component})
  if(TARGET ${target})
    return()
  endif()
  if(component STREQUAL "compiled")
    set(pattern *.cpp)
    set(base hmoe::hmoe)
  else()
    set(pattern *.cu)
    set(base hmoe::compiled hmoe::cuda)
  endif()

  file(GLOB sources ${folder}/hmoe/detail/compiled/${pattern})
  # Only hmoe's own bundle for GPUs shares them, so that its programs do not each hold every kernel.
  set(type STATIC)
  if(HMOE_SHARE_COMPILED)
    set(type SHARED)
  endif()
  add_library(${target} ${type} EXCLUDE_FROM_ALL ${sources})
  add_library(hmoe::${component} ALIAS ${target})
  target_link_libraries(${target} PUBLIC ${base})
  string(TOUPPER ${component} macro)
  target_compile_definitions(${target} PUBLIC HMOE_${macro})
  # So that a shared library or a Python module can link it.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON DEFINE_SYMBOL "")

  if(component STREQUAL "compiled")
    # For the programs that give a host_executor several threads.
    find_package(OpenMP QUIET COMPONENTS CXX)
    if(OpenMP_CXX_FOUND)
      target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
    endif()
  else()
    # hmoe::cuda brings the runtime that the program asks for, and CMake must not add the other beside it.
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY None)
  endif()
endfunction()
