shunter_library(module shunter_base shunter_hal shunter_module_proto shunter_onnx_proto OpenSSL::Crypto
                SPIRV-Tools-static)

shunter_add_folders()
