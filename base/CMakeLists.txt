shunter_library(base absl::status absl::statusor absl::strings absl::str_format
                absl::flat_hash_map absl::flat_hash_set absl::node_hash_map absl::inlined_vector Threads::Threads)
add_subdirectory(log)
