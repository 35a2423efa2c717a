#include "server/security/security.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>
#include <openssl/sha.h>

#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/notification.h"
#include "server/base/address.h"
#include "server/base/refusal.h"
#include "server/security/client_cas.h"
#include "server/security/tls.h"
#include "server/security/token_set.h"

namespace attnd {
namespace {

absl::string_view View(grpc::string_ref text) { return {text.data(), text.size()}; }

absl::StatusOr<Caller> CallerByToken(const grpc::ServerContext& context, const TokenSet& tokens) {
  constexpr absl::string_view kScheme = "Bearer ";
  const auto found = context.client_metadata().find("authorization");
  const absl::string_view value =
      found == context.client_metadata().end() ? absl::string_view() : View(found->second);
  if (!absl::StartsWithIgnoreCase(value, kScheme)) {
    return Refuse(reason::kTokenMissing,
                  "this server needs a token, as the metadata \"authorization: Bearer TOKEN\"");
  }
  std::optional<Caller> caller = tokens.Find(value.substr(kScheme.size()));
  if (!caller)
    return Refuse(reason::kTokenRejected, "the token is not one that this server accepts");
  return *std::move(caller);
}

// The tenant is the certificate's first alternative name, or else its common name. A certificate
// with neither is a tenant of its own.
Caller CallerByCertificate(const grpc::AuthContext& connection) {
  constexpr size_t kMaxNameBytes = 256;
  const std::vector<grpc::string_ref> names = connection.GetPeerIdentity();
  if (!names.empty() && names.front().size() <= kMaxNameBytes) {
    const std::string name = "cert:" + absl::CHexEscape(View(names.front()));
    return {.name = name, .identity = name};
  }
  // What is too long for a log or a label is known by its digest.
  const std::vector<grpc::string_ref> whole =
      names.empty() ? connection.FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME) : names;
  const absl::string_view text = whole.empty() ? "" : View(whole.front());
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  const std::string name = absl::StrCat(names.empty() ? "cert-sha256:" : "cert-name-sha256:",
                                        absl::BytesToHexString(digest));
  return {.name = name, .identity = name};
}

// gRPC's names are URIs: "ipv4:10.0.0.1:443", "ipv6:%5B::1%5D:443", "unix:PATH".
std::string NameByAddress(const grpc::ServerContext& context) {
  const std::string peer = context.peer();
  if (!peer.starts_with("ipv")) return "peer:unix";
  const size_t start = peer.find(':') + 1;
  return "peer:" + absl::StrReplaceAll(peer.substr(start, peer.rfind(':') - start),
                                       {{"%5B", "["}, {"%5D", "]"}});
}

class FileSecurity final : public Security {
 public:
  ~FileSecurity() override {
    stop_.Notify();
    if (watcher_.joinable()) watcher_.join();
  }

  absl::Status Start(const Options& options) {
    if (!options.tls_cert.empty()) {
      FlagFiles files = {{"--tls-cert", options.tls_cert}, {"--tls-key", options.tls_key}};
      const bool mutual = !options.tls_client_ca.empty();
      if (mutual) files.push_back({"--tls-client-ca", options.tls_client_ca});
      ATTND_ASSIGN_OR_RETURN(
          tls_, ReloadedFiles<TlsFiles>::Create("the certificates", files, TlsFiles::Parse));
      if (mutual) client_cas_ = std::make_unique<ClientCas>(*tls_);
    }
    if (!options.token_file.empty()) {
      const FlagFiles files = {{"--token-file", options.token_file}};
      ATTND_ASSIGN_OR_RETURN(tokens_,
                             ReloadedFiles<TokenSet>::Create("the tokens", files, TokenSet::Parse));
    }
    credentials_ = tls_ ? MakeTlsCredentials(*tls_) : grpc::InsecureServerCredentials();
    if (tls_ || tokens_)
      watcher_ = std::thread(&FileSecurity::Watch, this, options.reload_interval);
    return absl::OkStatus();
  }

  std::shared_ptr<grpc::ServerCredentials> credentials() const override { return credentials_; }

  absl::StatusOr<Caller> Authenticate(const grpc::ServerContext& context) const override {
    if (client_cas_) ATTND_RETURN_IF_ERROR(client_cas_->Check(*context.auth_context()));
    const std::string peer = NameByAddress(context);
    Caller caller = {.name = peer, .admin = true};
    if (tokens_) {
      ATTND_ASSIGN_OR_RETURN(caller, CallerByToken(context, *tokens_->value()));
    } else if (client_cas_) {
      caller = CallerByCertificate(*context.auth_context());
    }
    caller.local = peer == "peer:unix" || peer == "peer:[::1]" || peer.starts_with("peer:127.");
    return caller;
  }

 private:
  void Watch(absl::Duration interval) {
    while (!stop_.WaitForNotificationWithTimeout(interval)) {
      if (tls_) tls_->Look();
      if (tokens_) tokens_->Look();
    }
  }

  std::unique_ptr<ReloadedFiles<TlsFiles>> tls_;
  std::unique_ptr<ClientCas> client_cas_;  // Null without mutual TLS.
  std::unique_ptr<ReloadedFiles<TokenSet>> tokens_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  absl::Notification stop_;
  std::thread watcher_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Security>> Security::Create(const Options& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key: got one, expected both");
  }
  if (options.tls_cert.empty() && !options.tls_client_ca.empty()) {
    return absl::InvalidArgumentError("--tls-client-ca: needs --tls-cert and --tls-key");
  }
  auto security = std::make_unique<FileSecurity>();
  ATTND_RETURN_IF_ERROR(security->Start(options));
  return security;
}

std::optional<std::string> Security::ListenerWarning(const Options& options,
                                                     const std::string& listen) {
  const bool encrypted = !options.tls_cert.empty();
  const bool guarded = !options.tls_client_ca.empty() || !options.token_file.empty();
  if ((encrypted && guarded) || IsLocal(listen)) return std::nullopt;
  return absl::StrCat(
      listen, " is open to other machines",
      guarded ? "" : "; anyone who reaches it may call it (see --token-file, --tls-client-ca)",
      encrypted ? "" : "; tensors and tokens cross the network unencrypted (see --tls-cert)");
}

}  // namespace attnd
