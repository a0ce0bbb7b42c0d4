set(page ${CMAKE_CURRENT_SOURCE_DIR}/page)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page}.html ${page}.css ${page}.js)
foreach(kind html css js)
  file(READ ${page}.${kind} ${kind})
endforeach()
configure_file(files.cc.in files.cc @ONLY)

add_library(shunter_status_page STATIC ${CMAKE_CURRENT_BINARY_DIR}/files.cc)
target_include_directories(shunter_status_page PUBLIC ${PROJECT_SOURCE_DIR})
