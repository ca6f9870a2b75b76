// A large uninitialised object whose memory serves again, since fresh pages cost more than a short kernel.
#pragma once

#include <memory>
#include <vector>

namespace foveal::model {

template <class T>
class Recycled {
 public:
  Recycled() {
    if (spares().empty()) spares().push_back(std::make_unique_for_overwrite<T>());
    object_ = std::move(spares().back());
    spares().pop_back();
  }
  Recycled(const Recycled&) = delete;
  Recycled& operator=(const Recycled&) = delete;
  ~Recycled() { spares().push_back(std::move(object_)); }

  T* operator->() const { return object_.get(); }

 private:
  static std::vector<std::unique_ptr<T>>& spares() {
    static std::vector<std::unique_ptr<T>> objects;
    return objects;
  }

  std::unique_ptr<T> object_;
};

}  // namespace foveal::model
