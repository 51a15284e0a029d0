# Defines UCX::UCX and UCX_VERSION. Looks in UCX_ROOT and the system's folders.

find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
find_library(UCX_UCP_LIBRARY ucp)
find_library(UCX_UCS_LIBRARY ucs)
mark_as_advanced(UCX_INCLUDE_DIR UCX_UCP_LIBRARY UCX_UCS_LIBRARY)

if(EXISTS "${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h")
  file(STRINGS "${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h" UCX_VERSION REGEX "^#define UCP_API_(MAJOR|MINOR) ")
  list(TRANSFORM UCX_VERSION REPLACE "^.* " "")
  list(JOIN UCX_VERSION "." UCX_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(UCX
  REQUIRED_VARS UCX_UCP_LIBRARY UCX_UCS_LIBRARY UCX_INCLUDE_DIR VERSION_VAR UCX_VERSION)

if(UCX_FOUND AND NOT TARGET UCX::UCX)
  add_library(UCX::UCX UNKNOWN IMPORTED)
  set_target_properties(UCX::UCX PROPERTIES IMPORTED_LOCATION "${UCX_UCP_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIR}" INTERFACE_LINK_LIBRARIES "${UCX_UCS_LIBRARY};${CMAKE_DL_LIBS}")
endif()
