# find_package(@name@), with this folder in CMAKE_PREFIX_PATH, gives:
#   @name@::@name@           the shared library, which finds its weights beside itself
#   @name@::static          the static library, which looks for them beside the program
#   tw_WEIGHTS          the path of the weights
#   tw_copy_weights(T)  puts them beside the target T as it is built

set(tw_WEIGHTS "${CMAKE_CURRENT_LIST_DIR}/@name@.weights")

if(NOT TARGET @name@::@name@)
  add_library(@name@::@name@ SHARED IMPORTED)
  set_target_properties(@name@::@name@ PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/@shared@"
    IMPORTED_SONAME "@soname@"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
  if(WIN32)
    set_target_properties(@name@::@name@ PROPERTIES IMPORTED_IMPLIB "${CMAKE_CURRENT_LIST_DIR}/@name@.lib")
  endif()

  add_library(@name@::static STATIC IMPORTED)
  set_target_properties(@name@::static PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib@name@.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    INTERFACE_LINK_LIBRARIES "@libraries@")
endif()

function(tw_copy_weights target)
  add_custom_command(TARGET ${target} POST_BUILD VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${tw_WEIGHTS}" "$<TARGET_FILE_DIR:${target}>")
endfunction()
