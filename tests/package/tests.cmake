# Builds and runs the project in this folder against each way of getting hmoe.

set(work ${CMAKE_CURRENT_BINARY_DIR}/package)

# Adds package.WAY, and package.WAY.compiled, which builds the library again and so is only among the thorough tests.
function(hmoe_add_package_tests way)
  set(configure --build-generator ${CMAKE_GENERATOR}
    --build-options -DWAY=${way} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} ${ARGN})
  set(build ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_CURRENT_LIST_DIR})
  set(test --test-command ${PROJECT_SOURCE_DIR}/cmake/mpi-env ${CMAKE_CTEST_COMMAND} --output-on-failure --no-tests=error)
  hmoe_add_run(package.${way} LABELS host package COMMAND ${build} ${work}/${way} ${configure} ${test})
  # They start early and take turns, so that compiling overlaps the tests that sleep.
  set_tests_properties(package.${way} PROPERTIES COST 50 RESOURCE_LOCK compiler)
  hmoe_add_run(package.${way}.compiled LABELS host package THOROUGH
    COMMAND ${build} ${work}/${way}-compiled ${configure} -DCOMPILED=ON ${cuda_options} ${test})
endfunction()

set(cuda_options "")
if(hmoe_has_CUDA)
  set(cuda_options -DWITH_CUDA=ON -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER})
endif()

set(options -DCMAKE_PREFIX_PATH=${work}/prefix -DVERSION=${PROJECT_VERSION})
if(hmoe_has_MPI)
  list(APPEND options -DWITH_MPI=ON -DMPI_CXX_COMPILER=${MPI_CXX_COMPILER} -DMPIEXEC_EXECUTABLE=${MPIEXEC_EXECUTABLE})
endif()
if(hmoe_has_UCX)
  list(APPEND options -DWITH_UCX=ON -DUCX_INCLUDE_DIR=${UCX_INCLUDE_DIR}
    -DUCX_UCP_LIBRARY=${UCX_UCP_LIBRARY} -DUCX_UCS_LIBRARY=${UCX_UCS_LIBRARY})
endif()
if(hmoe_has_NCCL)
  list(APPEND options ${cuda_options} -DWITH_NCCL=ON -DNCCL_INCLUDE_DIR=${NCCL_INCLUDE_DIR} -DNCCL_LIBRARY=${NCCL_LIBRARY})
endif()
hmoe_add_run(package.install LABELS host package
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${work}/prefix)
hmoe_add_package_tests(installed ${options})
set_tests_properties(package.install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(package.installed package.installed.compiled PROPERTIES FIXTURES_REQUIRED installed)

if(TARGET hmoe_c AND Python3_FOUND)
  hmoe_add_run(package.c LABELS host package
    COMMAND ${PROJECT_SOURCE_DIR}/cmake/mpi-env ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tests/c/test_library.py --verbose)
  set(environment HMOE_CMAKE=${CMAKE_COMMAND} CMAKE_GENERATOR=${CMAKE_GENERATOR}
    HMOE_PREFIX=${work}/prefix HMOE_LIBDIR=${work}/prefix/${CMAKE_INSTALL_LIBDIR})
  set_tests_properties(package.c PROPERTIES FIXTURES_REQUIRED installed ENVIRONMENT "${environment}")
endif()

if(hmoe_has_NCCL AND Python3_FOUND)
  hmoe_add_run(package.toolchain LABELS host package
    COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/test_toolchain.py --verbose)
  set_tests_properties(package.toolchain PROPERTIES FIXTURES_REQUIRED installed ENVIRONMENT
    "HMOE_CMAKE=${CMAKE_COMMAND};HMOE_NVCC=${CMAKE_CUDA_COMPILER};HMOE_PREFIX=${work}/prefix")
endif()

hmoe_add_package_tests(subdirectory -DSOURCE=${PROJECT_SOURCE_DIR})

find_package(Git QUIET)
if(GIT_FOUND AND EXISTS ${PROJECT_SOURCE_DIR}/.git)
  hmoe_add_package_tests(fetched -DSOURCE=file://${PROJECT_SOURCE_DIR} -DHMOE_WITH_MPI=OFF)
endif()
