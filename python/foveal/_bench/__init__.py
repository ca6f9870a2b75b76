"""The benchmarks behind `foveal bench`."""
