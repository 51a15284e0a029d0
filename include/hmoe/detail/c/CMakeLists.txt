# libhmoe, the C API, with every backend that was found.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(hmoe_c SHARED ${sources})
add_library(hmoe::c ALIAS hmoe_c)
hmoe_use(hmoe_c MPI UCX CUDA NCCL)
target_include_directories(hmoe_c INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(hmoe_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# It only passes arguments on, so it is built as one unit and lightly optimised.
target_compile_options(hmoe_c PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(hmoe_c PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  OUTPUT_NAME hmoe EXPORT_NAME c VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map INSTALL_RPATH_USE_LINK_PATH ON)

if(HMOE_INSTALL)
  # Optional, so that installing the headers needs no build.
  install(TARGETS hmoe_c EXPORT hmoe-c-target OPTIONAL INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT hmoe-c-target NAMESPACE hmoe:: DESTINATION ${hmoe_package_dir})
  file(RELATIVE_PATH hmoe_lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(hmoe.pc.in hmoe.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/hmoe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
