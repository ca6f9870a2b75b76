"""Each function makes one kind of call's inputs, on PyTorch's default device, and returns a `Contest`."""
