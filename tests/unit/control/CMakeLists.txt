shunter_test(control unit shunter_control)

# The front looks for the worker beside its own program. Under a sanitizer both are checked.
add_dependencies(control_test shunter-worker)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
file(CREATE_LINK ../../bin/shunter-worker ${PROJECT_BINARY_DIR}/tests/bin/shunter-worker SYMBOLIC)
