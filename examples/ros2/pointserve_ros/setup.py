from setuptools import setup

setup(
    name="pointserve_ros",
    version="0.1.0",
    description="Streams point clouds to a pointserve server, and publishes labels, tracks and poses.",
    license="Apache-2.0",
    packages=["pointserve_ros"],
    python_requires=">=3.10",
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/pointserve_ros"]),
        ("share/pointserve_ros", ["package.xml"]),
    ],
    entry_points={"console_scripts": ["node = pointserve_ros.node:main"]},
)
