"""Stands in for SGLang's compiled kernels, which it imports even where it then uses PyTorch's."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
