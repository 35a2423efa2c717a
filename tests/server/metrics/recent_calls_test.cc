#include "server/metrics/recent_calls.h"

#include <algorithm>

#include "gtest/gtest.h"
#include "server/metrics/status_page.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

TEST(RecentCalls, AWindowHoldsExactlyTheCallsThatEndedInIt) {
  Random random(19);
  const absl::Time start = absl::FromUnixSeconds(1234);
  RecentCalls recent(start);
  std::vector<EndedCall> all;
  absl::Time now = start;
  for (int i = 0; i < 1500; ++i) {
    now += absl::Milliseconds(i % 700 == 699 ? 400'000 : random.Between(0, 1500));
    EndedCall call = {.start = now - absl::Microseconds(random.Between(0, 100'000)), .end = now};
    if (i % 3 == 0) call.stats = RequestStats{.flops = 2};
    if (i % 3 == 1) call.code = absl::StatusCode::kResourceExhausted;
    recent.Add(all.emplace_back(call));
    if (i % 25 != 0) continue;

    const absl::Duration length = i % 50 == 0 ? RecentCalls::kMemory : absl::Minutes(1);
    const RecentCalls::Window window = recent.Last(length, now);
    ASSERT_GE(window.length, std::min(length, now - start));
    ASSERT_LT(window.length, length + RecentCalls::kPeriod);
    std::vector<absl::Duration> expected, got;
    double flops = 0;
    int refused = 0;
    for (const EndedCall& each : all) {
      if (each.end < now - window.length) continue;
      expected.push_back(each.duration());
      flops += each.stats ? 2 : 0;
      refused += each.code != absl::StatusCode::kOk ? 1 : 0;
    }
    ASSERT_EQ(window.totals.calls, std::ssize(expected));
    ASSERT_EQ(window.totals.flops, flops);
    ASSERT_EQ(window.totals.refused, refused);
    std::sort(expected.rbegin(), expected.rend());
    expected.resize(std::min(expected.size(), RecentCalls::kSlowestCalls));
    for (const EndedCall& each : window.slowest) got.push_back(each.duration());
    ASSERT_EQ(got, expected);
  }
}

TEST(StatusPage, ShowsAGpusLoadAndKeepsTextAsText) {
  const DeviceLoad load = {int64_t{80} << 30, int64_t{60} << 30, 0.37};
  const ServerSnapshot server = {.devices = {{.description = "<b>", .load = load}}};
  const Metrics metrics({}, 0);
  const std::string page = RenderStatusPage(absl::UnavailableError("a&<i>"), server, metrics,
                                            RecentCalls(absl::UnixEpoch()), absl::UnixEpoch());
  for (const char* text : {"not ready: a&amp;&lt;i&gt;", "&lt;b&gt;", "37%", "60 GiB of 80 GiB"}) {
    EXPECT_NE(page.find(text), std::string::npos) << text;
  }
}

}  // namespace
}  // namespace attnd::test
