<?xml version="1.0"?>
<package format="3">
  <name>pointserve_ros</name>
  <version>0.1.0</version>
  <description>Streams point clouds to a pointserve server, and publishes labels, tracks and poses.</description>
  <maintainer email="maintainers@example.org">The pointserve maintainers</maintainer>
  <license>Apache-2.0</license>

  <!-- It also needs the client, which has no rosdep key: pip install ./deploy/client -->
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>rosidl_runtime_py</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>tf2_ros_py</exec_depend>
  <exec_depend>vision_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
