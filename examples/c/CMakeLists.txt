# Builds the first example against an installed streampool.
cmake_minimum_required(VERSION 3.15)
project(quickstart C)
find_package(streampool 0.1 REQUIRED)

add_executable(quickstart quickstart.c)
target_link_libraries(quickstart streampool::streampool)

add_executable(quickstart-static quickstart.c)
target_link_libraries(quickstart-static streampool::static)
