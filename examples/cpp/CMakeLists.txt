cmake_minimum_required(VERSION 3.18)
project(pointserve_stream_client LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(POINTSERVE_PROTOS "${CMAKE_CURRENT_SOURCE_DIR}/../../protos" CACHE PATH "The directory of pointserve/v1")

# pkg-config, because Ubuntu 22.04's gRPC package has no CMake files.
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++ protobuf)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(proto "${POINTSERVE_PROTOS}/pointserve/v1/pointserve.proto")
set(generated "${CMAKE_CURRENT_BINARY_DIR}/pointserve/v1/pointserve")
add_custom_command(
  OUTPUT "${generated}.pb.cc" "${generated}.pb.h" "${generated}.grpc.pb.cc" "${generated}.grpc.pb.h"
  COMMAND "${PROTOC}" "-I${POINTSERVE_PROTOS}" --cpp_out=. --grpc_out=. "--plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}"
          "${proto}"
  DEPENDS "${proto}"
  VERBATIM)

add_executable(stream_client stream_client.cc "${generated}.pb.cc" "${generated}.grpc.pb.cc")
target_include_directories(stream_client PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(stream_client PRIVATE PkgConfig::GRPC Threads::Threads)
