#pragma once

#include <stdexcept>

namespace foveal {

/// The base of everything that Foveal throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has the wrong shape, device or value. Nothing has been written.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// An argument has the wrong element type. Nothing has been written.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// The driver is missing or a launch failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace foveal
