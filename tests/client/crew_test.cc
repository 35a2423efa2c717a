#include "client/cpp/crew.h"

#include <unistd.h>

#include <latch>
#include <thread>

#include "gtest/gtest.h"

namespace attnd::client {
namespace {

// Its tasks end only if they all run at once.
std::vector<pid_t> ThreadsOf(Crew& crew, int count) {
  std::vector<pid_t> threads(count);
  std::latch all(count);
  crew.Run(count, [&](size_t i) {
    all.arrive_and_wait();
    threads[i] = gettid();
  });
  return threads;
}

TEST(Crew, RunsTasksSideBySideAndKeepsOnlySoManyThreads) {
  Crew crew(2);
  const std::vector<pid_t> first = ThreadsOf(crew, 3), second = ThreadsOf(crew, 5);
  EXPECT_EQ(first[0], gettid());
  EXPECT_EQ(std::vector(second.begin(), second.begin() + 3), first);
  int kept = 0;
  for (const pid_t thread : ThreadsOf(crew, 5)) kept += std::ranges::count(second, thread) > 0;
  EXPECT_EQ(kept, 3);
}

TEST(Crew, ServesManyCallers) {
  Crew crew(3);
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int i = 0; i < 20; ++i) EXPECT_EQ(std::ranges::count(ThreadsOf(crew, 1 + i % 4), 0), 0);
    });
  }
}

}  // namespace
}  // namespace attnd::client
