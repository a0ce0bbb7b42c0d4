shunter_library(access shunter_control gRPC::grpc++ OpenSSL::SSL)
