// A Batcher decides what each of a device's workers runs next.
//
// - Work never waits for company. Whatever is ready starts as soon as a worker is idle. So a batch
//   forms from what piled up while all workers were busy, or from tasks that a LaunchHold kept
//   back.
// - Each priority has a FairQueue, and PriorityTurns says whose turn it is. The first task of that
//   queue leads the launch, with as many ready blocks as suit one launch. So a long request runs as
//   slices, one at a time. Other callers, and requests of other sizes, get their turn in between.
// - Another task, of any priority, joins the launch if it has the same kernel and all its ready
//   blocks fit in the room that is left. Lengths and options don't matter. So a long request never
//   slows a short request's launch.
// - A task is *long* if it needs more than one launch. While short tasks are about, long tasks run
//   only in launches of the brief size, one launch at a time and without short tasks. So a short
//   task finds a worker idle, and the device is soon free.
// - A caller is *busy* if it has more work than fits in one launch. While other callers are about,
//   busy callers make way: they run one small launch at a time, and join no other launch. Otherwise
//   they would fill the device while the others' replies travel.
// - A task that is cancelled, or past its deadline, starts nothing more.
// - The batcher measures how long work takes. It refuses a new task that would wait too long to
//   meet its deadline, and drops a queued one that can no longer meet it. It does neither on an
//   idle device, where trying costs nobody anything.
// - When a shared launch fails, each of its tasks runs again alone, so that only the task at fault
//   fails. A slice that can't run twice therefore never shares a launch. When the device itself
//   fails, all tasks fail.
// - A launch that outlasts its timeout counts as a failure of the device. Its tasks no longer count
//   as running. Nothing will use the device's memory again, so their owners need not wait.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/scheduler/fair_queue.h"
#include "server/scheduler/priority.h"
#include "server/scheduler/speed_estimate.h"
#include "server/scheduler/work_plan.h"
#include "server/worker/worker.h"

namespace attnd {

struct TaskOptions {
  absl::Time deadline = absl::InfiniteFuture();  // On the batcher's clock.
  Priority priority = Priority::kNormal;
  std::string caller;  // The job's memory and time count against this caller's share.
  // The batcher calls this when a launch with the task has ended, or when it has given the task up.
  // It must not block. The call may come from any thread, from inside a call on any task, and even
  // just after this task's destruction.
  std::function<void()> on_progress = [] {};
  // If this is set, the task starts nothing while it points to true. See LaunchHold.
  std::shared_ptr<const std::atomic<bool>> held;
};

struct TaskProgress {
  absl::Status status;  // Once it is not OK, nothing more starts.
  int64_t blocks_done = 0;
  bool queued = false;
  bool running = false;  // The device is using the task's memory.
  int launches = 0;
  int largest_batch = 0;
  absl::Duration queue_time;
  absl::Duration kernel_time;
};

// A batcher is thread-safe. It has no thread of its own, and does its work inside the calls on it.
class Batcher {
 public:
  struct Options {
    LaunchSize launch_size;
    std::optional<LaunchSize> brief_launch_size;  // If this is unset, no task counts as long.
    // Short tasks count as being about for this long after one was queued beside a long task. So
    // do other callers, after one of their tasks was queued beside a busy caller's.
    absl::Duration brief_time = absl::Seconds(1);
    // The time allowed for a launch of `launch_size`. The allowance grows in proportion if more
    // FLOPs are on the device, because a block can't be cut or other launches are ahead.
    absl::Duration launch_timeout = absl::InfiniteDuration();
    int max_batch_tasks = 256;
    int max_launch_segments = 4096;
    // Neither callback may block.
    std::function<void(int tasks)> on_launch = [](int) {};
    std::function<void(const absl::Status&)> on_device_failure = [](const absl::Status&) {};
  };

  // A Task is one request's place in the batcher.
  class Task {
   public:
    // `batcher` and `plan` outlive the task. If the task is refused, progress() says so at once.
    Task(Batcher& batcher, const WorkPlan& plan, TaskOptions options);
    // Waits for a running launch. To avoid that, cancel first and wait until it is not running.
    ~Task();

    // Sets the copies to run before the first block. Call it before SetReady(). The copies outlive
    // the task.
    void SetUploads(std::span<const Copy> uploads) { uploads_ = uploads; }
    // Sets the quantizations to run after those copies, on the same terms.
    void SetQuantizations(std::span<const Quantization> work) { quantizations_ = work; }
    // Says that the first `blocks` blocks have their inputs. The number never decreases.
    void SetReady(int64_t blocks);
    // Stops the task with the failure `why`. If it has already failed, the first failure stays.
    void Cancel(const absl::Status& why);
    TaskProgress progress() const;

   private:
    friend class Batcher;

    bool held() const { return options_.held && *options_.held; }

    Batcher& batcher_;
    const WorkPlan& plan_;
    const TaskOptions options_;
    const double cost_;
    const bool long_;
    std::span<const Copy> uploads_;
    std::span<const Quantization> quantizations_;

    // Guarded by the batcher's mutex.
    TaskProgress progress_;
    int64_t blocks_ready_ = 0;
    bool must_run_alone_ = false;
    bool started_busy_ = false;  // Its caller was busy when its last slice started.
    absl::Time queued_at_;
    FairQueue<Task>::Place place_;
    Load load_;  // It counts no item unless the task is queued or running.
    SpeedEstimate* speed_ = nullptr;
  };

  // The clock and the workers are not owned. No task outlives the batcher.
  Batcher(Options options, const Clock& clock, std::vector<Worker*> workers);

  // Gives idle workers whatever has become free to start since a hold ended.
  void StartReadyTasks() ABSL_LOCKS_EXCLUDED(mutex_);

  // Fails every present and future task with `why`, which is UNAVAILABLE.
  void FailDevice(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);

  // Fails the device if a launch has outlasted its timeout. Call it periodically.
  void CheckLaunches() ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns how many tasks are ready and wait for a worker.
  int64_t queue_depth() const ABSL_LOCKS_EXCLUDED(mutex_);

  // Estimates how long the device needs for all the work that is ready or running.
  absl::Duration backlog() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Member {
    Task* task;
    WorkPlan::Slice slice;
  };
  using Batch = std::vector<Member>;
  struct Room {
    double flops = 0;
    int64_t segments = 0;
    absl::Duration time = absl::InfiniteDuration();  // Until the first deadline among the members.
    absl::Duration used_time;
  };
  struct Running {
    Batch batch;
    double cost = 0;
    absl::Time start, deadline;
    absl::Duration shared_start;  // See SharedTime().
  };
  using Queue = FairQueue<Task>;
  class Transaction;

  Queue& QueueOf(Priority priority) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return queues_[static_cast<int>(priority)];
  }
  void Enqueue(Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dequeue(Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the task's queue how much of it is ready or running.
  void UpdateLoad(Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Estimates how long it takes the task's caller and size class to get `time` on the device.
  absl::Duration TimeToGet(const Task& task, absl::Duration time) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // These return a failure if the task should not be admitted, or should not run its next slice.
  absl::Status CheckNewDeadline(const Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckLeadersDeadline(const Task& task, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Stop(Task& task, const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StopAll(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Batch TakeBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool KeepsBrief(const Task& task, absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool IsOfBusyCaller(const Task& task) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool MakesWay(const Task& task, absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool MayStart(const Task& task, absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Moves `tasks` to `batch` while `room` lasts. The batch's first task sets `room`.
  // Returns false once the batch can take no more.
  bool Fill(std::span<Task* const> tasks, absl::Time now, Batch& batch, Room& room)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the time on a clock that runs at 1/n of the real rate while n launches are running. So
  // the times that it gives to launches add up to the time for which the device was busy.
  absl::Duration SharedTime() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Divides the `time` of a launch between its tasks.
  void Charge(const Batch& batch, absl::Duration time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Start(Worker& worker, const Batch& batch) ABSL_LOCKS_EXCLUDED(mutex_);
  void Watch(Worker& worker, const Batch& batch) ABSL_LOCKS_EXCLUDED(mutex_);
  void Finish(Worker& worker, const absl::StatusOr<absl::Duration>& kernel_time)
      ABSL_LOCKS_EXCLUDED(mutex_);

  const Options options_;
  const Clock& clock_;
  const int64_t workers_;

  mutable absl::Mutex mutex_;
  absl::Status device_status_ ABSL_GUARDED_BY(mutex_);
  std::vector<Worker*> idle_workers_ ABSL_GUARDED_BY(mutex_);
  std::unordered_set<Task*> tasks_ ABSL_GUARDED_BY(mutex_);
  std::array<Queue, kPriorities.size()> queues_ ABSL_GUARDED_BY(mutex_);
  PriorityTurns turns_ ABSL_GUARDED_BY(mutex_);
  int64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t queued_tasks_ ABSL_GUARDED_BY(mutex_) = 0;
  // By kernel and by the size class of a launch, since a small launch is slower for each FLOP.
  std::map<std::string, std::map<int, SpeedEstimate>> speeds_ ABSL_GUARDED_BY(mutex_);
  absl::Duration shared_time_ ABSL_GUARDED_BY(mutex_);
  absl::Time shared_time_at_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<Worker*, Running> running_ ABSL_GUARDED_BY(mutex_);
  int long_tasks_ ABSL_GUARDED_BY(mutex_) = 0;
  int long_tasks_running_ ABSL_GUARDED_BY(mutex_) = 0;
  int busy_tasks_running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time brief_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time make_way_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // Calls to workers and owners that are due once the mutex is released.
  std::vector<std::function<void()>> deferred_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd
