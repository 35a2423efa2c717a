#include "server/metrics/status_page.h"

#include <algorithm>
#include <initializer_list>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace attnd {
namespace {

constexpr const char* kHead = R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="5">
<title>attnd</title>
<style>
:root{color-scheme:light dark;--muted:#59636e;--rule:#d8dee4;--good:#13855c;--bad:#cf222e}
@media(prefers-color-scheme:dark){:root{--muted:#9aa4af;--rule:#30363d;--good:#46c795;--bad:#ff7b72}}
body{font:14px/1.4 system-ui,sans-serif;max-width:90rem;margin:1.5rem auto;padding:0 1rem}
.row{display:flex;flex-wrap:wrap;gap:0 3rem}
section{overflow-x:auto}
h1{font-size:1.5rem;margin:0}
h2{font-size:1.05rem;margin:1.4rem 0 .3rem}
p,th{color:var(--muted);font-weight:400}
p{margin:.3rem 0}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:.2rem 1rem .2rem 0;border-bottom:1px solid var(--rule);white-space:nowrap;text-align:left}
.number{text-align:right}
.good{color:var(--good)}.bad{color:var(--bad)}
</style>
)html";

std::string Escaped(const std::string& text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
}

// Returns three digits of `value`, in the largest unit that it fills.
std::string Scaled(double value, double step, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= step && unit + 1 != units.end(); ++unit) value /= step;
  return value >= 100 ? absl::StrFormat("%.0f%s", value, *unit)
                      : absl::StrFormat("%.3g%s", value, *unit);
}

std::string Plain(double value) { return Scaled(value, 1, {""}); }
std::string Bytes(auto bytes) {
  return Scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB"});
}
std::string Time(absl::Duration time) {
  return Scaled(absl::ToDoubleMicroseconds(time), 1000, {" µs", " ms", " s"});
}
std::string WholeSeconds(absl::Duration time) {
  return time < absl::Seconds(1) ? "0s" : absl::FormatDuration(absl::Floor(time, absl::Seconds(1)));
}
std::string Percent(double share) { return absl::StrFormat("%.0f%%", 100 * share); }

// A Table is one section of the page. Its cells are text, which it escapes.
class Table {
 public:
  // The first `text_columns` columns hold words, and the others numbers.
  Table(const char* title, size_t text_columns, const std::vector<std::string>& heads)
      : text_columns_(text_columns),
        columns_(heads.size()),
        html_(absl::StrCat("<section><h2>", title, "</h2><table>")) {
    AddCells("th", heads);
    html_ += "\n";
  }

  // Cells that are left out stay empty.
  void Add(std::vector<std::string> cells) {
    cells.resize(columns_);
    AddCells("td", cells);
    html_ += "\n";
  }

  // The last cell of this row is a bar that shows `used` of `capacity`.
  void AddWithBar(const std::vector<std::string>& cells, int64_t used, int64_t capacity) {
    AddCells("td", cells);
    absl::StrAppend(&html_, "<td><meter max=", capacity, " value=", used, "></meter>\n");
  }

  std::string Html() const { return html_ + "</table></section>\n"; }

 private:
  void AddCells(const char* tag, const std::vector<std::string>& cells) {
    html_ += "<tr>";
    for (size_t i = 0; i < cells.size(); ++i) {
      absl::StrAppend(&html_, "<", tag, i < text_columns_ ? ">" : " class=number>",
                      Escaped(cells[i]));
    }
  }

  const size_t text_columns_, columns_;
  std::string html_;
};

std::string Heading(const absl::Status& readiness, const ServerSnapshot& server) {
  const std::string state =
      readiness.ok()
          ? "<span class=good>ready</span>"
          : absl::StrCat("<span class=bad>not ready: ", Escaped(std::string(readiness.message())),
                         "</span>");
  return absl::StrCat("<h1>attnd " ATTND_VERSION " is ", state, "</h1>\n<p>Up for ",
                      WholeSeconds(server.uptime), ". The process has used ",
                      Plain(server.process.cpu_seconds), " s of CPU time, and holds ",
                      Bytes(server.process.resident_bytes),
                      " of host memory. <a href=metrics>All metrics</a></p>\n");
}

std::string Devices(std::span<const DeviceSnapshot> devices) {
  Table table("Devices", 2,
              {"device", "model", "queued", "caches", "GPU busy", "GPU memory in use"});
  for (const DeviceSnapshot& device : devices) {
    const auto& [memory, used, utilization] = device.load;
    table.Add({device.device, device.description, absl::StrCat(device.queue_depth),
               absl::StrCat(device.caches), utilization ? Percent(*utilization) : "",
               memory && used ? absl::StrCat(Bytes(*used), " of ", Bytes(*memory)) : ""});
  }
  return table.Html();
}

std::string Pools(const ServerSnapshot& server) {
  Table table("Pools", 2, {"device", "pool", "in use", "peak", "size", ""});
  const auto add = [&](const std::string& device, const PoolUsage& pool) {
    table.AddWithBar({device, pool.name, Bytes(pool.used_bytes), Bytes(pool.peak_bytes),
                      Bytes(pool.capacity_bytes)},
                     pool.used_bytes, pool.capacity_bytes);
  };
  for (const DeviceSnapshot& device : server.devices) {
    for (const PoolUsage& pool : device.pools) add(device.device, pool);
  }
  if (server.caches.host_tier) add("host", *server.caches.host_tier);
  const PortSnapshot& port = server.port;
  table.AddWithBar({"host", "message buffers", Bytes(port.buffered_bytes), "",
                    Bytes(port.buffer_capacity_bytes)},
                   port.buffered_bytes, port.buffer_capacity_bytes);
  table.AddWithBar({"host", "open calls", absl::StrCat(port.open_streams), "",
                    absl::StrCat(port.stream_capacity)},
                   port.open_streams, port.stream_capacity);
  return table.Html();
}

std::string Tiers(const CacheSnapshot& caches, const Metrics& metrics) {
  Table table("Tiers", 1, {"tier", "holds", "written since the start", "read since the start"});
  const auto total = [&](CacheEvent event) { return Bytes(metrics.Total(event)); };
  table.Add({"devices", Bytes(caches.device_bytes)});
  if (caches.host_tier) {
    table.Add({"host", Bytes(caches.host_tier->used_bytes), total(CacheEvent::kBytesToHost),
               total(CacheEvent::kBytesToDevice)});
  } else {
    table.Add({"host", "off"});
  }
  if (caches.has_store) {
    table.Add({"store", "", total(CacheEvent::kBytesWritten), total(CacheEvent::kBytesRead)});
  } else {
    table.Add({"store", "off"});
  }
  return table.Html();
}

std::string Rates(std::span<const RecentCalls::Window> windows) {
  Table rates("Rates, per second", 1,
              {"in the last", "calls", "refused", "failed", "tensors in", "tensors out", "work"});
  Table means("The mean request", 1,
              {"in the last", "time", "pages", "queue", "upload", "kernel", "download", "batch"});
  for (const RecentCalls::Window& window : windows) {
    const RecentCalls::Totals& sum = window.totals;
    const double seconds = std::max(absl::ToDoubleSeconds(window.length), 1.0);
    const auto rate = [&](auto total) { return static_cast<double>(total) / seconds; };
    rates.Add({WholeSeconds(window.length), Plain(rate(sum.calls)), Plain(rate(sum.refused)),
               Plain(rate(sum.failed)), Bytes(rate(sum.input_bytes)), Bytes(rate(sum.output_bytes)),
               Scaled(rate(sum.flops) / 1e6, 1000, {" MFLOP", " GFLOP", " TFLOP"})});
    if (sum.computed == 0) continue;
    const auto mean = [&](absl::Duration total) { return Time(total / sum.computed); };
    means.Add({WholeSeconds(window.length), mean(sum.total_time), mean(sum.pages_time),
               mean(sum.queue_time), mean(sum.upload_time), mean(sum.kernel_time),
               mean(sum.download_time),
               Plain(static_cast<double>(sum.batch_sizes) / static_cast<double>(sum.computed))});
  }
  return rates.Html() + means.Html();
}

std::string Slowest(std::span<const EndedCall> calls, absl::Time now) {
  Table table("The slowest recent calls", 5,
              {"request id", "method", "outcome", "device", "kernel name", "ended", "time", "pages",
               "queue", "upload", "kernel", "download", "batch", "tensors"});
  for (const EndedCall& call : calls) {
    const std::string success =
        call.failed_rows == 0 ? "OK" : absl::StrCat("failed rows: ", call.failed_rows);
    const RequestStats stats = call.stats.value_or(RequestStats());
    std::vector<std::string> cells = {call.request_id,
                                      call.method,
                                      call.reason.empty() ? success : call.reason,
                                      stats.device,
                                      stats.kernel,
                                      WholeSeconds(now - std::min(now, call.end)) + " ago",
                                      Time(call.duration()),
                                      Time(call.pages_time)};
    if (call.stats) {
      cells.insert(cells.end(),
                   {Time(stats.queue_time), Time(stats.upload_time), Time(stats.kernel_time),
                    Time(stats.download_time), absl::StrCat(stats.batch_size),
                    Bytes(stats.input_bytes + stats.output_bytes)});
    }
    table.Add(cells);
  }
  return table.Html();
}

}  // namespace

std::string RenderStatusPage(const absl::Status& readiness, const ServerSnapshot& server,
                             const Metrics& metrics, const RecentCalls& recent, absl::Time now) {
  std::vector<RecentCalls::Window> windows;
  for (const absl::Duration length : {absl::Seconds(10), absl::Minutes(1), RecentCalls::kMemory}) {
    RecentCalls::Window window = recent.Last(length, now);
    // On a young server, the longer windows are all the same.
    if (windows.empty() || window.length > windows.back().length) {
      windows.push_back(std::move(window));
    }
  }
  return absl::StrCat(kHead, Heading(readiness, server), "<div class=row>\n",
                      Devices(server.devices), Tiers(server.caches, metrics),
                      "</div><div class=row>\n", Rates(windows), "</div><div class=row>\n",
                      Pools(server), "</div><div class=row>\n",
                      Slowest(windows.back().slowest, now), "</div>\n</html>\n");
}

}  // namespace attnd
