"""Switches that put the kernels under another library. Each imports that library only when it is turned on."""
