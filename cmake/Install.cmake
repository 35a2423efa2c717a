# Installs the programs, and the libraries as a CMake package: find_package(attnd), then link
# attnd::kernels or attnd::client. Each has its own file of targets, so that the kernels need no gRPC.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)

set(components kernels)
if(ATTND_SERVICE)
  # The programs must still find libraries outside the system's folders, such as conda's.
  set_target_properties(attnd attnctl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS attnd attnctl)
  list(APPEND components client)
  # The client needs only kernels/core, but a program that links it may use any of the kernels.
  target_link_libraries(attnd_client INTERFACE $<INSTALL_INTERFACE:attnd::kernels>)
endif()
foreach(component IN LISTS components)
  install(EXPORT attnd-${component} FILE ${component}Targets.cmake NAMESPACE attnd::
          DESTINATION ${package_folder} COMPONENT development)
endforeach()

configure_package_config_file(cmake/attndConfig.cmake.in attndConfig.cmake
                              INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(attndConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attndConfig.cmake ${PROJECT_BINARY_DIR}/attndConfigVersion.cmake
        DESTINATION ${package_folder} COMPONENT development)
