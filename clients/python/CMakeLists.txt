# The package is assembled in python/shunter of the build tree: the extension, and links to the rest.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(package ${PROJECT_BINARY_DIR}/python/shunter)

add_library(shunter_python MODULE native/callback.cc native/convert.cc native/dlpack.cc native/module.cc)
target_compile_definitions(shunter_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(shunter_python PRIVATE shunter_client Python3::Module)
# Other extensions bring their own gRPC and Protobuf, so export nothing but the entry point.
target_link_options(shunter_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
set_target_properties(shunter_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})

add_dependencies(programs shunter_python)

file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS shunter/*.py shunter/*.pyi shunter/py.typed)
foreach(source IN LISTS sources ITEMS ${CMAKE_CURRENT_SOURCE_DIR}/shunter/compile
                                     ${CMAKE_CURRENT_SOURCE_DIR}/shunter/cubed)
  get_filename_component(name ${source} NAME)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
