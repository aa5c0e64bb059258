"""A ROS 2 node for pointserve. Only the module `node` imports ROS."""
