"""GPU loops to source in CUDA C, HIP, Metal or OpenCL C, and from that to what a driver loads."""
