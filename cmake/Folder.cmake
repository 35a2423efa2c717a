# attnd_folder(<target> [EXECUTABLE | SHARED] [SOURCES <file>...] [PUBLIC <target>...]
#              [PRIVATE <target>...] [FRIEND_OF <target>...] [INSTALL kernels | client])
#
# Makes the current folder one target: a static library, or a library of headers if it has no
# SOURCES. A subfolder is part of it, unless that has a CMakeLists.txt of its own.
#
# Headers are included by their path from the root, as in "server/job/job.h", but the root is on no
# include path. Each target has a tree of links to its own files instead. So a target sees itself
# and what it links, and any other include fails the build.
#
# A folder with an include/ subfolder shows only that to those that link it. Its other headers are
# private, except to a target that is FRIEND_OF it. INSTALL puts the library and its include/ into
# that component of the installed package.
function(attnd_folder target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "EXECUTABLE;SHARED" INSTALL "SOURCES;PUBLIC;PRIVATE;FRIEND_OF")
  set(trees ${PROJECT_BINARY_DIR}/folders)
  set(here ${CMAKE_CURRENT_SOURCE_DIR})

  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${here})
  file(REMOVE_RECURSE ${trees}/${target})
  file(MAKE_DIRECTORY ${trees}/${target}/${path})
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${here} [a-z]*)
  foreach(entry IN LISTS entries)
    if(NOT EXISTS ${here}/${entry}/CMakeLists.txt)
      file(CREATE_LINK ${here}/${entry} ${trees}/${target}/${path}/${entry} SYMBOLIC)
    endif()
  endforeach()

  set(scope PUBLIC)
  if(arg_EXECUTABLE)
    add_executable(${target} ${arg_SOURCES})
  elseif(arg_SHARED)
    add_library(${target} SHARED ${arg_SOURCES})
  elseif(arg_SOURCES)
    add_library(${target} STATIC ${arg_SOURCES})
  else()
    add_library(${target} INTERFACE)
    set(scope INTERFACE)
  endif()
  target_link_libraries(${target} ${scope} ${arg_PUBLIC})
  if(arg_SOURCES)
    target_link_libraries(${target} PRIVATE ${arg_PRIVATE} ${arg_FRIEND_OF})
    list(TRANSFORM arg_FRIEND_OF PREPEND ${trees}/)
    target_include_directories(${target} PRIVATE ${trees}/${target} ${arg_FRIEND_OF})
  endif()

  set(shown ${trees}/${target})
  if(EXISTS ${here}/include)
    set(shown ${here}/include)
  endif()
  target_include_directories(${target} ${scope} $<BUILD_INTERFACE:${shown}>)

  if(arg_INSTALL)
    string(REGEX REPLACE ^attnd_ "" name ${target})
    set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS ${target} EXPORT attnd-${arg_INSTALL} ARCHIVE COMPONENT development
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(DIRECTORY include/ TYPE INCLUDE COMPONENT development OPTIONAL)
  endif()
endfunction()
