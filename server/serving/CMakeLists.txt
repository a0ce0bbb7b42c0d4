if(SHUNTER_CORE_ONLY)
  return()
endif()

shunter_library(serving shunter_control shunter_inference_proto)
