from pointserve_gateway.backends.triton_model import TritonPythonModel  # noqa: F401
