#include "server/base/address.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace attnd {

absl::StatusOr<HostPort> HostPort::Parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  HostPort address = {.host = text.substr(0, colon)};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  if (colon == std::string::npos || address.host.empty() ||
      address.host.find_first_of(bracketed ? ", " : ":, ") != std::string::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat("address: got \"", absl::CHexEscape(text), "\", expected HOST:PORT"));
  }
  return address;
}

std::string HostPort::ToString() const { return absl::StrCat(host, ":", port); }

bool IsAddress(const std::string& text) {
  return text.starts_with("unix:") ? text != "unix:" : HostPort::Parse(text).ok();
}

bool IsWildcard(const std::string& address) {
  return address.starts_with("0.0.0.0:") || address.starts_with("[::]:");
}

bool IsLocal(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr ipv4{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) {
    return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]";
}

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return name;
}

bool UnixSocketInUse(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  // These errors come from a listener whose backlog is full, and from one for packets.
  const bool in_use =
      connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 ||
      errno == EAGAIN || errno == EPROTOTYPE;
  close(probe);
  return in_use;
}

}  // namespace attnd
