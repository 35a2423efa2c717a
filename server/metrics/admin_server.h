// The HTTP port for operators: the status page, /metrics, /healthz and /readyz.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/base/address.h"

struct MHD_Daemon;

namespace attnd {

// An AdminServer has a thread of its own, so a probe never queues behind a request. That thread
// never waits for a peer. When too many connections are open it closes the oldest, so slow peers
// can't keep a probe out.
class AdminServer {
 public:
  // These functions make the pages. The server's thread calls them until the server is destroyed.
  struct Pages {
    std::function<std::string()> status;  // HTML.
    std::function<std::string()> metrics;
    // OK is answered with 200, and anything else with 503 and the message.
    std::function<absl::Status()> healthy;
    std::function<absl::Status()> ready;
  };

  static absl::StatusOr<std::unique_ptr<AdminServer>> Create(const std::string& listen,
                                                             Pages pages);
  ~AdminServer();

  // Returns the address, with the port that was really bound.
  std::string address() const { return address_.ToString(); }

 private:
  struct Callbacks;

  AdminServer(HostPort address, Pages pages)
      : address_(std::move(address)), pages_(std::move(pages)) {}

  HostPort address_;
  const Pages pages_;
  std::list<int> sockets_;  // The open connections, oldest first. Only the server's thread uses it.
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace attnd
