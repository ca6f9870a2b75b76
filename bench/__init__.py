"""Times Foveal beside the kernels of an installed vLLM. docs/performance.md has the method."""
