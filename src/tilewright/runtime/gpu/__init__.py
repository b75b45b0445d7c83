"""Run a `GpuProgram` on a device. Each driver API has one file, imported when it is first needed."""
