#include "server/metrics/admin_server.h"

#include <microhttpd.h>
#include <netdb.h>
#include <sys/socket.h>

#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/descriptor_reserve.h"

namespace attnd {
namespace {

constexpr size_t kMostConnections = kReservedDescriptors / 2;
constexpr unsigned kIdleSeconds = 5;

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Returns null if the host has no address. A name stands for its IPv4 address.
Addresses Resolve(const HostPort& address) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
  const addrinfo hints = {.ai_family = host == address.host ? AF_INET : AF_INET6,
                          .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, freeaddrinfo};
}

MHD_Result Send(MHD_Connection* connection, unsigned code, std::string body,
                const char* type = "text/plain; charset=utf-8") {
  MHD_Response* const response =
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
  MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
  MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
  MHD_add_response_header(response, "Content-Security-Policy",
                          "default-src 'none'; style-src 'unsafe-inline'");
  const MHD_Result queued = MHD_queue_response(connection, code, response);
  MHD_destroy_response(response);
  return queued;
}

MHD_Result SendProbe(MHD_Connection* connection, const absl::Status& status) {
  return status.ok() ? Send(connection, 200, "ok\n")
                     : Send(connection, 503, absl::StrCat(status.message(), "\n"));
}

}  // namespace

struct AdminServer::Callbacks {
  static MHD_Result Answer(void* server, MHD_Connection* connection, const char* url,
                           const char* verb, const char* /*version*/, const char* /*body*/,
                           size_t* /*body_bytes*/, void** /*state*/) {
    const Pages& pages = static_cast<const AdminServer*>(server)->pages_;
    const std::string_view method = verb;
    const std::string_view path = url;
    if (method != "GET" && method != "HEAD") return Send(connection, 405, "use GET\n");
    if (path == "/") return Send(connection, 200, pages.status(), "text/html; charset=utf-8");
    if (path == "/healthz") return SendProbe(connection, pages.healthy());
    if (path == "/readyz") return SendProbe(connection, pages.ready());
    if (path == "/metrics") {
      return Send(connection, 200, pages.metrics(), "text/plain; version=0.0.4; charset=utf-8");
    }
    return Send(connection, 404, "try /, /metrics, /healthz or /readyz\n");
  }

  static void Track(void* server, MHD_Connection* connection, void** /*state*/,
                    MHD_ConnectionNotificationCode event) {
    std::list<int>& sockets = static_cast<AdminServer*>(server)->sockets_;
    const int socket =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    sockets.remove(socket);
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) return;
    sockets.push_back(socket);
    if (sockets.size() <= kMostConnections) return;
    shutdown(sockets.front(), SHUT_RDWR);  // The library sees that, and closes it.
    sockets.pop_front();
  }
};

absl::StatusOr<std::unique_ptr<AdminServer>> AdminServer::Create(const std::string& listen,
                                                                 Pages pages) {
  ATTND_ASSIGN_OR_RETURN(HostPort address, HostPort::Parse(listen));
  const Addresses resolved = Resolve(address);
  std::unique_ptr<AdminServer> server(new AdminServer(std::move(address), std::move(pages)));
  if (resolved) {
    // With poll(), the library accepts one connection at a time, and serves the others in between.
    const unsigned flags = MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
                           (resolved->ai_family == AF_INET6 ? MHD_USE_DUAL_STACK : 0);
    server->daemon_ = MHD_start_daemon(
        flags, server->address_.port, nullptr, nullptr, Callbacks::Answer, server.get(),  //
        MHD_OPTION_SOCK_ADDR, resolved->ai_addr,                                          //
        MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds,                                      //
        MHD_OPTION_NOTIFY_CONNECTION, Callbacks::Track, server.get(), MHD_OPTION_END);
  }
  if (server->daemon_ == nullptr) {
    return absl::UnavailableError(absl::StrCat("--admin-listen: cannot listen on ",
                                               server->address(),
                                               ": it is in use, or is not this machine's"));
  }
  server->address_.port = MHD_get_daemon_info(server->daemon_, MHD_DAEMON_INFO_BIND_PORT)->port;
  OpenReserveTo(MHD_get_daemon_info(server->daemon_, MHD_DAEMON_INFO_LISTEN_FD)->listen_fd);
  return server;
}

AdminServer::~AdminServer() {
  if (daemon_ == nullptr) return;
  OpenReserveTo(-1);
  MHD_stop_daemon(daemon_);
}

}  // namespace attnd
