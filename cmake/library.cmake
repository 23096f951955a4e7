# libshardwire.so, which programs link as shardwire::shardwire. They see the public headers alone.

# The objects, not the archives, since a linker drops from an archive what nothing calls yet.
set(objects ${SHARDWIRE_FOLDERS})
list(REMOVE_ITEM objects tools)
list(TRANSFORM objects REPLACE ".+" "$<TARGET_OBJECTS:shardwire_\\0>")
add_library(shardwire_library SHARED ${objects})
add_library(shardwire::shardwire ALIAS shardwire_library)

# Before 1.0, a minor release may change the layout of the C++ types.
set_target_properties(shardwire_library PROPERTIES
  OUTPUT_NAME shardwire EXPORT_NAME shardwire LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_include_directories(shardwire_library INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(shardwire_library INTERFACE cxx_std_20)
target_link_libraries(shardwire_library PRIVATE shardwire_capi)
target_link_options(shardwire_library PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map LINKER:--no-undefined)

# Nothing that is installed names the prefix, so the prefix can be moved.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardwire)
install(TARGETS shardwire_library EXPORT shardwire)
install(DIRECTORY include/shardwire TYPE INCLUDE)
install(EXPORT shardwire NAMESPACE shardwire:: FILE shardwireConfig.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(shardwireConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardwireConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
  ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/shardwire.pc.in shardwire.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shardwire.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
