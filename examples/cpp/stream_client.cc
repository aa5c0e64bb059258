// Streams KITTI scans to a server with temporal=true, and prints each frame's pose and tracks.
//
//   stream_client HOST:PORT SCAN.bin...

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "pointserve/v1/pointserve.grpc.pb.h"

namespace v1 = pointserve::v1;
using Stream = grpc::ClientReaderWriter<v1::Frame, v1::FrameAnswer>;

constexpr double kScanIntervalSeconds = 0.1;

// An unreadable file gives an empty cloud, which the server answers with an error.
std::string ReadFile(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

// Replace this with your sensor driver.
void WriteFrames(Stream* stream, const std::vector<std::string>& paths) {
  for (size_t index = 0; index < paths.size(); ++index) {
    v1::Frame frame;
    frame.set_id(std::to_string(index));
    frame.set_timestamp(index * kScanIntervalSeconds);
    // If the vehicle has odometry, add its 16 values with frame.mutable_pose()->add_matrix(value).
    frame.mutable_request()->set_cloud(ReadFile(paths[index]));
    if (index == 0) {
      // A live sensor also calls frame.set_latest_only(true), so that stale frames are dropped.
      auto& options = *frame.mutable_request()->mutable_options();
      options["columns"] = "4";  // float32 x, y, z and intensity
      options["temporal"] = "true";
      options["instances"] = "true";
    }
    if (!stream->Write(frame)) break;  // the call has ended, and Finish returns the cause
  }
  stream->WritesDone();
}

// Arrays are little-endian, as x86 and Arm are.
template <typename T>
std::vector<T> ReadArray(const v1::Answer& answer, const std::string& name) {
  const std::string& data = answer.arrays().at(name).data();
  std::vector<T> values(data.size() / sizeof(T));
  std::memcpy(values.data(), data.data(), values.size() * sizeof(T));
  return values;
}

void PrintAnswer(const std::string& frame_id, const v1::Answer& answer) {
  const auto labels = ReadArray<int16_t>(answer, "labels");
  const auto moving = ReadArray<uint8_t>(answer, "moving");
  const auto& classes = answer.classes();
  const auto road_label = std::find(classes.begin(), classes.end(), "road") - classes.begin();
  std::cout << "frame " << frame_id << ": " << labels.size() << " points, "
            << std::count(labels.begin(), labels.end(), road_label) << " road, "
            << std::count(moving.begin(), moving.end(), 1) << " moving";
  if (answer.has_pose()) {
    const auto& matrix = answer.pose().matrix();
    std::cout << ", sensor at " << matrix[3] << " " << matrix[7] << " " << matrix[11];
  }
  std::cout << "\n";
  for (const v1::Instance& instance : answer.instances()) {
    const v1::Vector3& velocity = instance.velocity();
    std::cout << "  track " << instance.id() << " " << instance.class_name() << " "
              << std::hypot(velocity.x(), velocity.y(), velocity.z()) << " m/s"
              << (instance.moving() ? " moving\n" : "\n");
  }
}

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: stream_client HOST:PORT SCAN.bin...\n";
    return 2;
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // the default is 4 MB
  const auto stub =
      v1::PointServe::NewStub(grpc::CreateCustomChannel(argv[1], grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  if (const char* api_key = std::getenv("POINTSERVE_API_KEY")) {
    context.AddMetadata("authorization", std::string("Bearer ") + api_key);
  }
  const auto stream = stub->Stream(&context);

  // Writing has its own thread: the server stops reading while its responses are unread.
  std::thread writer(WriteFrames, stream.get(), std::vector<std::string>(argv + 2, argv + argc));
  std::cout << std::fixed << std::setprecision(2);
  for (v1::FrameAnswer response; stream->Read(&response);) {
    if (response.has_error()) {
      std::cout << "frame " << response.id() << ": " << response.error().code() << ": " << response.error().detail()
                << "\n";
    } else {
      PrintAnswer(response.id(), response.answer());
    }
  }
  writer.join();

  // After UNAVAILABLE, a vehicle opens another stream, whose first frame has the options again.
  const grpc::Status status = stream->Finish();
  if (!status.ok()) std::cerr << "the stream failed: " << status.error_message() << "\n";
  return status.ok() ? 0 : 1;
}
