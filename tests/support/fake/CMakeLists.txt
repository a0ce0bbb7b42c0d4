shunter_library(fake shunter_hal GTest::gtest)
