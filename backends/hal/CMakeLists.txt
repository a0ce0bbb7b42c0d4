shunter_library(hal shunter_base)
