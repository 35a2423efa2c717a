// Reads tests/vectors, the cases that the Python client must pass too.
#pragma once

#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>

#include "nlohmann/json.hpp"

namespace attnd::client {

using Json = nlohmann::json;

inline Json Vectors(const std::string& name, const std::string& key = "cases") {
  const char* in_bundle = std::getenv("ATTND_VECTORS_DIR");
  const std::string folder = in_bundle != nullptr ? in_bundle : ATTND_VECTORS_DIR;
  Json cases = Json::parse(std::ifstream(folder + "/" + name + ".json")).at(key);
  if (cases.empty()) throw std::runtime_error(name + ".json has no " + key);
  return cases;
}

}  // namespace attnd::client
