#include "server/base/log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <cmath>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace attnd {
namespace {

std::atomic<LogFormat> log_format = LogFormat::kText;

constexpr size_t kMostQueuedLines = 4096;

// spdlog only queues a flush. This sink tells when the writer has come to it.
class FlushWatcher final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  // Calls `request`, which queues one flush, and waits for that flush.
  void AwaitOwn(void (*request)(), absl::Duration patience) {
    const absl::MutexLock lock(&counts_mutex_);
    const int64_t own = ++requested_;
    request();
    const auto done = [&] { return done_ >= own; };
    counts_mutex_.AwaitWithTimeout(absl::Condition(&done), patience);
  }

 private:
  void sink_it_(const spdlog::details::log_msg& /*message*/) override {}
  void flush_() override {
    const absl::MutexLock lock(&counts_mutex_);
    ++done_;
  }

  absl::Mutex counts_mutex_;
  int64_t requested_ = 0, done_ = 0;
};

struct LogParts {
  LogParts() { logger->set_pattern("%v"); }

  const std::shared_ptr<spdlog::details::thread_pool> writer =
      std::make_shared<spdlog::details::thread_pool>(kMostQueuedLines, /*threads_n=*/1);
  const std::shared_ptr<FlushWatcher> flushes = std::make_shared<FlushWatcher>();
  const std::shared_ptr<spdlog::logger> logger = std::make_shared<spdlog::async_logger>(
      "attnd", spdlog::sinks_init_list{std::make_shared<spdlog::sinks::stderr_sink_mt>(), flushes},
      writer, spdlog::async_overflow_policy::overrun_oldest);
};

// It is never destroyed, since that would wait for the writer.
const LogParts& TheLog() {
  static const LogParts* const parts = new LogParts;
  return *parts;
}

spdlog::logger& Logger() { return *TheLog().logger; }

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  return kLevels[static_cast<int>(level)];
}

std::string Printable(std::string_view text) {
  std::string printable;
  for (const char c : text) {
    if (absl::ascii_isprint(c)) {
      printable += c;
    } else {
      absl::StrAppend(&printable, "\\x", absl::Hex(static_cast<unsigned char>(c), absl::kZeroPad2));
    }
  }
  return printable;
}

// The result is also a valid JSON string.
std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(Printable(text), {{"\\", "\\\\"}, {"\"", "\\\""}}),
                      "\"");
}

std::string ValueOf(const LogField& field) {
  const auto* text = std::get_if<std::string>(&field.value);
  if (text != nullptr) return Quoted(*text);
  // A count keeps all its digits. Any other number keeps six.
  const double number = std::get<double>(field.value);
  const bool is_count = number == std::trunc(number) && std::abs(number) <= 0x1p53;
  return is_count ? absl::StrCat(static_cast<int64_t>(number)) : absl::StrCat(number);
}

}  // namespace

std::string FormatLogLine(const LogRecord& record, LogFormat format) {
  constexpr const char* kLevels[] = {"debug", "info", "warning", "error"};
  const char* const level = kLevels[static_cast<int>(record.level)];
  const std::string time =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", record.time, absl::UTCTimeZone());
  if (format == LogFormat::kText) {
    std::string line = absl::StrCat(time, " ", level, " ", Printable(record.message));
    for (const LogField& field : record.fields) {
      absl::StrAppend(&line, " ", field.name, "=", ValueOf(field));
    }
    return line;
  }
  std::string line = absl::StrCat(R"({"time":")", time, R"(","level":")", level, R"(","message":)",
                                  Quoted(record.message));
  for (const LogField& field : record.fields) {
    absl::StrAppend(&line, ",\"", field.name, "\":", ValueOf(field));
  }
  return line + "}";
}

void SetLogLevel(LogLevel level) { Logger().set_level(ToSpdlog(level)); }

void SetLogFormat(LogFormat format) { log_format = format; }

bool LogEnabled(LogLevel level) { return Logger().should_log(ToSpdlog(level)); }

void Log(LogLevel level, std::string_view message, std::span<const LogField> fields) {
  if (!LogEnabled(level)) return;
  const std::string line = FormatLogLine({absl::Now(), level, message, fields}, log_format);
  Logger().log(ToSpdlog(level), spdlog::string_view_t(line.data(), line.size()));
}

void FlushLog(absl::Duration patience) {
  TheLog().flushes->AwaitOwn([] { Logger().flush(); }, patience);
}

int64_t DroppedLogLines() { return static_cast<int64_t>(TheLog().writer->overrun_counter()); }

}  // namespace attnd
