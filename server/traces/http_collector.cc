// OTLP over HTTP, with binary messages.
#include <curl/curl.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <new>

#include "absl/strings/str_cat.h"
#include "server/traces/collector.h"

namespace attnd {
namespace {

using CurlLong = long;  // NOLINT(google-runtime-int)

constexpr size_t kMostReplyBytes = 1 << 20;

std::string Gzipped(const std::string& bytes) {
  constexpr int kWindowWithGzipHeader = MAX_WBITS + 16;
  z_stream stream = {};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kWindowWithGzipHeader, MAX_MEM_LEVEL,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);  // With that much room, it can't fail.
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

class HttpCollector final : public Collector {
 public:
  explicit HttpCollector(const TraceSettings& settings) : gzip_(settings.gzip) {
    AddHeader("Content-Type: application/x-protobuf");
    AddHeader("Expect:");  // Otherwise libcurl asks first whether it may send a large body.
    if (gzip_) AddHeader("Content-Encoding: gzip");
    for (const auto& [name, value] : settings.headers) AddHeader(absl::StrCat(name, ": ", value));
    Set(CURLOPT_HTTPHEADER, headers_.get());
    Set(CURLOPT_URL, settings.endpoint.c_str());
    Set(CURLOPT_USERAGENT, "attnd/" ATTND_VERSION);
    Set(CURLOPT_NOSIGNAL, CurlLong{1});
    Set(CURLOPT_WRITEFUNCTION, &Receive);
    Set(CURLOPT_ERRORBUFFER, error_);
    if (settings.is_local) Set(CURLOPT_PROXY, "");
    if (!settings.ca_file.empty()) Set(CURLOPT_CAINFO, settings.ca_file.c_str());
    if (!settings.cert_file.empty()) Set(CURLOPT_SSLCERT, settings.cert_file.c_str());
    if (!settings.key_file.empty()) Set(CURLOPT_SSLKEY, settings.key_file.c_str());
  }

  Answer Send(const std::string& request, absl::Duration timeout) override {
    const std::string body = gzip_ ? Gzipped(request) : request;
    std::string reply;
    Set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
    Set(CURLOPT_POSTFIELDS, body.data());
    Set(CURLOPT_WRITEDATA, &reply);
    Set(CURLOPT_TIMEOUT_MS, std::max<CurlLong>(1, absl::ToInt64Milliseconds(timeout)));
    if (const CURLcode result = curl_easy_perform(handle_.get()); result != CURLE_OK) {
      return {.failure = Explain(result), .may_retry = true};
    }
    CurlLong status = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &status);
    if (status / 100 == 2) return {.reply = reply};
    curl_off_t seconds = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &seconds);
    return {.failure = absl::StrCat("HTTP status ", status),
            .may_retry = status == 429 || status == 502 || status == 503 || status == 504,
            .retry_delay = absl::Seconds(seconds)};
  }

 private:
  static size_t Receive(char* data, size_t /*one*/, size_t bytes, void* reply) {
    return static_cast<std::string*>(reply)->append(data, bytes).size() <= kMostReplyBytes ? bytes
                                                                                           : 0;
  }

  std::string Explain(CURLcode result) const {
    // libcurl takes a gRPC server's first frame for a reply in HTTP/0.9.
    if (result == CURLE_UNSUPPORTED_PROTOCOL) {
      return "its reply is not HTTP/1. If it speaks gRPC, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc";
    }
    return error_[0] != '\0' ? error_ : curl_easy_strerror(result);
  }

  void Set(CURLoption option, auto value) { curl_easy_setopt(handle_.get(), option, value); }
  void AddHeader(const std::string& line) {
    headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  }

  const bool gzip_;
  char error_[CURL_ERROR_SIZE] = {};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_slist_free_all};
  const std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace

std::unique_ptr<Collector> MakeHttpCollector(const TraceSettings& settings) {
  return std::make_unique<HttpCollector>(settings);
}

}  // namespace attnd
