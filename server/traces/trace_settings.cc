#include "server/traces/trace_settings.h"

#include <curl/curl.h>

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/base/address.h"

namespace attnd {
namespace {

constexpr int kMostMilliseconds = 3'600'000;
constexpr int kMostSpans = 1'000'000;

std::string Trimmed(std::string text) {
  absl::StripAsciiWhitespace(&text);
  return text;
}

std::string PercentDecoded(const std::string& text) {
  int size = 0;
  const std::unique_ptr<char, void (*)(void*)> decoded(
      curl_easy_unescape(nullptr, text.c_str(), 0, &size), curl_free);
  return {decoded.get(), static_cast<size_t>(size)};
}

// A collector refuses a whole batch for one text that is not UTF-8.
bool IsUtf8(const std::string& text) {
  try {
    return !nlohmann::json(text).dump().empty();
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

// Returns the HOST:PORT of a URL, or nothing if that is no valid URL of HTTP or HTTPS.
std::optional<std::string> AddressIn(const std::string& url) {
  if (!url.starts_with("http://") && !url.starts_with("https://")) return std::nullopt;
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return std::string(text != nullptr ? text : "");
  };
  return absl::StrCat(part(CURLUPART_HOST), ":", part(CURLUPART_PORT));
}

// Variables reads the environment, and warns of bad values. An empty variable counts as unset.
class Variables {
 public:
  Variables(const TraceSettings::Environment& environment, std::vector<std::string>& warnings)
      : environment_(environment), warnings_(warnings) {}

  std::string Text(const std::string& name) const {
    const char* const value = environment_(name.c_str());
    return value != nullptr ? Trimmed(value) : "";
  }

  // Returns the name of an exporter's variable. The one for traces wins over the general one.
  std::string OfExporter(const char* suffix) const {
    const std::string own = absl::StrCat("OTEL_EXPORTER_OTLP_TRACES_", suffix);
    return Text(own).empty() ? absl::StrCat("OTEL_EXPORTER_OTLP_", suffix) : own;
  }

  // Returns what `read` makes of an exporter's variable. After a bad value for traces, it reads the
  // general one.
  auto ReadOfExporter(const char* suffix, auto read) {
    const std::string name = OfExporter(suffix),
                      general = absl::StrCat("OTEL_EXPORTER_OTLP_", suffix);
    const size_t warnings = warnings_.size();
    const auto value = read(name);
    return warnings_.size() == warnings || name == general ? value : read(general);
  }

  std::string ChoiceOfExporter(const char* suffix, std::initializer_list<const char*> choices) {
    return ReadOfExporter(suffix, [&](const std::string& name) { return Choice(name, choices); });
  }

  // The first choice is the default.
  std::string Choice(const std::string& name, std::initializer_list<const char*> choices) {
    std::string value = absl::AsciiStrToLower(Text(name));
    if (std::ranges::find(choices, value) != choices.end()) return value;
    if (!value.empty()) Warn(name, absl::StrCat("one of ", absl::StrJoin(choices, ", ")));
    return *choices.begin();
  }

  std::optional<double> Number(const std::string& name, int least, int most) {
    const std::string text = Text(name);
    double number = 0;
    if (absl::SimpleAtod(text, &number) && least <= number && number <= most) return number;
    if (!text.empty()) Warn(name, absl::StrCat(least, " to ", most));
    return std::nullopt;
  }

  void SetCount(const std::string& name, int& count) {
    count = static_cast<int>(Number(name, 1, kMostSpans).value_or(count));
  }

  absl::Duration Time(const std::string& name, absl::Duration usual) {
    const std::optional<double> number = Number(name, 1, kMostMilliseconds);
    return number ? absl::Milliseconds(*number) : usual;
  }

  // Reads KEY=VALUE,KEY=VALUE.
  TraceSettings::Pairs List(const std::string& name,
                            bool (*allows)(const std::string& key, const std::string& value)) {
    TraceSettings::Pairs pairs;
    const std::vector<std::string> entries =
        absl::StrSplit(Text(name), ',', absl::SkipWhitespace());
    for (const std::string& entry : entries) {
      const size_t equals = entry.find('=');
      const std::string key = Trimmed(entry.substr(0, equals));
      pairs[key] = PercentDecoded(Trimmed(entry.substr(equals + 1)));
      if (equals != std::string::npos && !key.empty() && allows(key, pairs[key])) continue;
      WarnWithoutValue(name, "got a bad entry, expected KEY=VALUE with commas in between");
      return {};
    }
    return pairs;
  }

  void Warn(const std::string& name, const std::string& expected) {
    WarnWithoutValue(
        name, absl::StrCat("got \"", absl::CHexEscape(Text(name)), "\", expected ", expected));
  }

  // This is for a variable that may hold a secret.
  void WarnWithoutValue(const std::string& name, const std::string& why) {
    warnings_.push_back(absl::StrCat(name, " is ignored: ", why));
  }

 private:
  const TraceSettings::Environment& environment_;
  std::vector<std::string>& warnings_;
};

// gRPC aborts on any other metadata, and in HTTP a line's end would start another header.
bool IsHeader(const std::string& key, const std::string& value) {
  const auto in_name = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  return std::ranges::all_of(key, in_name) && std::ranges::all_of(value, absl::ascii_isprint);
}

// Returns false if the variables name no collector.
bool ReadEndpoint(Variables& variables, bool has_default, TraceSettings& settings) {
  const bool uses_grpc = settings.uses_grpc;
  const std::string name = variables.OfExporter("ENDPOINT");
  std::string url = variables.Text(name);
  if (url.empty()) {
    if (!has_default) return false;
    url = uses_grpc ? "http://localhost:4317" : "http://localhost:4318";
  }
  if (uses_grpc && url.find("://") == std::string::npos) {
    const bool plain = variables.ChoiceOfExporter("INSECURE", {"false", "true"}) == "true";
    url = (plain ? "http://" : "https://") + url;
  }
  const std::optional<std::string> address = AddressIn(url);
  if (!address) {
    variables.WarnWithoutValue(name, "expected a valid URL with http:// or https:// first");
    return false;
  }
  settings.address = *address;
  settings.is_local = IsLocal(*address) || IsWildcard(*address);
  const bool is_whole = uses_grpc || name == "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
  settings.endpoint = is_whole ? url : absl::StrCat(absl::StripSuffix(url, "/"), "/v1/traces");
  return true;
}

void ReadTlsFiles(Variables& variables, TraceSettings& settings) {
  settings.ca_file = variables.Text(variables.OfExporter("CERTIFICATE"));
  settings.cert_file = variables.Text(variables.OfExporter("CLIENT_CERTIFICATE"));
  const std::string key = variables.OfExporter("CLIENT_KEY");
  if (!settings.cert_file.empty()) {
    settings.key_file = variables.Text(key);
  } else if (!variables.Text(key).empty()) {
    variables.WarnWithoutValue(key, "expected OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE with it");
  }
}

void ReadSampler(Variables& variables, TraceSettings& settings) {
  const std::string sampler =
      variables.Choice("OTEL_TRACES_SAMPLER",
                       {"parentbased_always_on", "parentbased_always_off",
                        "parentbased_traceidratio", "always_on", "always_off", "traceidratio"});
  settings.follows_caller = sampler.starts_with("parentbased");
  if (sampler.ends_with("off")) settings.ratio = 0;
  if (sampler.ends_with("ratio")) {
    settings.ratio = variables.Number("OTEL_TRACES_SAMPLER_ARG", 0, 1).value_or(1);
  }
}

TraceSettings::Pairs ReadResource(Variables& variables) {
  TraceSettings::Pairs resource = variables.List(
      "OTEL_RESOURCE_ATTRIBUTES", [](const std::string& key, const std::string& value) {
        return IsUtf8(key) && IsUtf8(value);
      });
  if (const std::string name = variables.Text("OTEL_SERVICE_NAME"); !IsUtf8(name)) {
    variables.Warn("OTEL_SERVICE_NAME", "UTF-8");
  } else if (!name.empty()) {
    resource["service.name"] = name;
  }
  resource.insert(
      {{"service.name", "attnd"}, {"service.version", ATTND_VERSION}, {"host.name", HostName()}});
  return resource;
}

}  // namespace

std::optional<TraceSettings> TraceSettings::Read(const Environment& environment,
                                                 std::vector<std::string>& warnings) {
  Variables variables(environment, warnings);
  if (variables.Choice("OTEL_SDK_DISABLED", {"false", "true"}) == "true") return std::nullopt;
  const std::string exporters = absl::AsciiStrToLower(variables.Text("OTEL_TRACES_EXPORTER"));
  const bool names_otlp = exporters.find("otlp") != std::string::npos;  // It may be a list.
  if (!names_otlp && variables.Choice("OTEL_TRACES_EXPORTER", {"otlp", "none"}) == "none") {
    return std::nullopt;
  }

  TraceSettings settings;
  settings.uses_grpc = variables.ChoiceOfExporter("PROTOCOL", {"http/protobuf", "grpc"}) == "grpc";
  if (!ReadEndpoint(variables, /*has_default=*/names_otlp, settings)) return std::nullopt;
  settings.headers = variables.ReadOfExporter(
      "HEADERS", [&](const std::string& name) { return variables.List(name, IsHeader); });
  settings.gzip = variables.ChoiceOfExporter("COMPRESSION", {"none", "gzip"}) == "gzip";
  ReadTlsFiles(variables, settings);
  settings.timeout = variables.ReadOfExporter(
      "TIMEOUT", [&](const std::string& name) { return variables.Time(name, settings.timeout); });
  settings.resource = ReadResource(variables);
  ReadSampler(variables, settings);
  settings.delay = variables.Time("OTEL_BSP_SCHEDULE_DELAY", settings.delay);
  variables.SetCount("OTEL_BSP_MAX_QUEUE_SIZE", settings.most_queued_spans);
  variables.SetCount("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", settings.most_batch_spans);
  settings.most_batch_spans = std::min(settings.most_batch_spans, settings.most_queued_spans);
  return settings;
}

}  // namespace attnd
