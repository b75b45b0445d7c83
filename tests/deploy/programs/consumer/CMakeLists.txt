cmake_minimum_required(VERSION 3.16)
project(consumer CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

find_package(doubler REQUIRED)
find_package(lookup REQUIRED)
find_package(sums REQUIRED)

add_executable(consumer main.cpp)
target_link_libraries(consumer doubler::static lookup::static sums::sums)
lookup_copy_weights(consumer)
