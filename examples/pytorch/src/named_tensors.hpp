// The tensors of a call, by name, since many are optional.
#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <cstdint>
#include <map>
#include <string>

#include <hmoe/core/routing.hpp>

#include "tensors.hpp"

namespace hmoe_torch {

using tensor_map = std::map<std::string, tensor>;

/// A name that is absent gives an empty view. Needs no GIL.
class named_tensors {
 public:
  explicit named_tensors(const tensor_map& all) : all_(&all) {}

  const tensor& operator[](const char* name) const {
    const auto found = all_->find(name);
    return found == all_->end() ? none_ : found->second;
  }
  template <class T>
  hmoe::matrix_view<T> matrix(const char* name) const {
    return hmoe_torch::matrix<T>(name, (*this)[name]);
  }
  template <class T>
  hmoe::vector_view<T> vector(const char* name) const {
    return hmoe_torch::vector<T>(name, (*this)[name]);
  }
  hmoe::routing routing() const { return {matrix<std::int32_t>("ids"), matrix<float>("weights")}; }

 private:
  const tensor_map* all_;
  tensor none_;
};

}  // namespace hmoe_torch
