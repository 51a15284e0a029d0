# Installs the headers, the sources of hmoe::compiled, and the package that find_package(hmoe) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(hmoe_package_dir ${CMAKE_INSTALL_DATADIR}/cmake/hmoe)

install(DIRECTORY include/ kernels/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} REGEX "/detail/c$" EXCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/hmoe)
foreach(component hmoe mpi ucx cuda nccl)
  install(TARGETS hmoe_${component} EXPORT hmoe-${component}-target
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT hmoe-${component}-target NAMESPACE hmoe:: DESTINATION ${hmoe_package_dir})
endforeach()

write_basic_package_version_file(hmoe-config-version.cmake COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)
install(FILES cmake/hmoe-config.cmake cmake/hmoe-compiled.cmake cmake/hmoe-versions.cmake cmake/FindNCCL.cmake
  cmake/FindUCX.cmake ${PROJECT_BINARY_DIR}/hmoe-config-version.cmake DESTINATION ${hmoe_package_dir})
