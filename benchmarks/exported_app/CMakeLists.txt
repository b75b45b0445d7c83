cmake_minimum_required(VERSION 3.16)
project(exported_app C CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(model REQUIRED)

add_executable(from_c "${model_DIR}/example.c")
target_link_libraries(from_c model::model)

add_executable(from_cxx main.cpp)
target_link_libraries(from_cxx model::static)
model_copy_weights(from_cxx)
