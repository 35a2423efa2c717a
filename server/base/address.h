// The addresses that the server listens on.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace attnd {

struct HostPort {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;      // Port 0 asks for any free port.

  static absl::StatusOr<HostPort> Parse(const std::string& text);
  std::string ToString() const;
};

// Returns whether `text` is HOST:PORT or unix:PATH.
bool IsAddress(const std::string& text);

// Returns whether a --listen address stands for all of this machine's addresses.
bool IsWildcard(const std::string& address);

// Returns whether an address is on loopback or is a Unix socket.
bool IsLocal(const std::string& address);

std::string HostName();

// Returns whether some process accepts connections at the Unix socket `path`.
bool UnixSocketInUse(const std::string& path);

}  // namespace attnd
