#include "server/scheduler/batcher.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "server/base/refusal.h"

namespace attnd {
namespace {

// While a busy caller makes way for others, its launches have this share of the usual FLOPs.
constexpr double kShareWhileMakingWay = 1.0 / 8;

// Estimates are wrong now and then, and work that ends late is wasted. So estimated times are
// multiplied by these before they are compared with a deadline.
constexpr double kMarginOnWait = 1.25;        // For the time that other tasks take.
constexpr double kMarginIfReplaceable = 1.5;  // Another task of its class can take its place.
constexpr double kMarginOnceStarted = 0.5;    // Dropping it wastes the work that is already done.

// Returns 0 for a `ratio` of over 1/4 and up to 1. Each factor of 4 adds one.
int SizeClass(double ratio) {
  return static_cast<int>(std::ceil(std::log2(std::max(ratio, 1e-30)) / 2));
}

std::string Milliseconds(absl::Duration time) {
  return absl::StrCat(absl::ToDoubleMilliseconds(absl::Trunc(time, absl::Microseconds(1))), " ms");
}

}  // namespace

// A Transaction holds the mutex. At its end it gives idle workers their next launches, releases the
// mutex, and makes the deferred calls.
class ABSL_SCOPED_LOCKABLE Batcher::Transaction {
 public:
  explicit Transaction(Batcher& batcher) ABSL_EXCLUSIVE_LOCK_FUNCTION(batcher.mutex_)
      : batcher_(batcher) {
    batcher.mutex_.Lock();
  }

  ~Transaction() ABSL_UNLOCK_FUNCTION() {
    // Launches go first, so that the device isn't idle while the owners are told.
    const auto notices = std::exchange(batcher_.deferred_, {});
    if (dispatch_) batcher_.Dispatch();
    const auto launches = std::exchange(batcher_.deferred_, {});
    batcher_.mutex_.Unlock();
    for (const auto& call : launches) call();
    for (const auto& call : notices) call();
  }

  void StartNothing() { dispatch_ = false; }

 private:
  Batcher& batcher_;
  bool dispatch_ = true;
};

Batcher::Task::Task(Batcher& batcher, const WorkPlan& plan, TaskOptions options)
    : batcher_(batcher),
      plan_(plan),
      options_(std::move(options)),
      cost_(plan.Cost({0, plan.blocks()})),
      long_(batcher.options_.brief_launch_size && cost_ > batcher.options_.launch_size.flops) {
  const int size_class = SizeClass(cost_ / batcher.options_.launch_size.flops);
  const absl::MutexLock lock(&batcher_.mutex_);
  place_ = {options_.caller, std::max(size_class, 0), ++batcher_.arrivals_};
  speed_ = &batcher_.speeds_[plan.kernel()][std::min(size_class, 1)];
  progress_.status = batcher_.device_status_;
  if (progress_.status.ok()) progress_.status = batcher_.CheckNewDeadline(*this);
  batcher_.tasks_.insert(this);
  batcher_.long_tasks_ += long_;
}

Batcher::Task::~Task() {
  const absl::MutexLock lock(&batcher_.mutex_);
  batcher_.Stop(*this, absl::CancelledError());
  const auto idle = [this] { return !progress_.running; };
  batcher_.mutex_.Await(absl::Condition(&idle));
  batcher_.tasks_.erase(this);
  batcher_.long_tasks_ -= long_;
}

void Batcher::Task::SetReady(int64_t blocks) {
  Transaction transaction(batcher_);
  blocks_ready_ = blocks;
  batcher_.Enqueue(*this);
  // Ranking the queue again for each step of a large batch would take quadratic time.
  if (held()) transaction.StartNothing();
}

void Batcher::Task::Cancel(const absl::Status& why) {
  const absl::MutexLock lock(&batcher_.mutex_);
  batcher_.Stop(*this, why);
}

TaskProgress Batcher::Task::progress() const {
  const absl::MutexLock lock(&batcher_.mutex_);
  return progress_;
}

Batcher::Batcher(Options options, const Clock& clock, std::vector<Worker*> workers)
    : options_(std::move(options)),
      clock_(clock),
      workers_(std::ssize(workers)),
      idle_workers_(std::move(workers)),
      queues_{Queue(options_.launch_size.flops), Queue(options_.launch_size.flops),
              Queue(options_.launch_size.flops)} {}

void Batcher::StartReadyTasks() { const Transaction transaction(*this); }

void Batcher::FailDevice(const absl::Status& why) {
  const Transaction transaction(*this);
  StopAll(why);
}

void Batcher::CheckLaunches() {
  const Transaction transaction(*this);
  const absl::Time now = clock_.Now();
  const auto late = std::ranges::find_if(
      running_, [&](const auto& launch) { return now > launch.second.deadline; });
  if (late == running_.end()) return;
  StopAll(absl::UnavailableError(absl::StrCat("a launch has not ended after ",
                                              absl::FormatDuration(now - late->second.start),
                                              " (--launch-timeout)")));
  for (const auto& [worker, launch] : std::exchange(running_, {})) {
    for (const auto& [task, slice] : launch.batch) {
      task->progress_.running = false;
      UpdateLoad(*task);
      deferred_.push_back(task->options_.on_progress);
    }
  }
}

int64_t Batcher::queue_depth() const {
  const absl::MutexLock lock(&mutex_);
  return queued_tasks_;
}

absl::Duration Batcher::backlog() const {
  const absl::MutexLock lock(&mutex_);
  absl::Duration time;
  for (const Queue& queue : queues_) time += queue.load().time;
  return time;
}

void Batcher::Enqueue(Task& task) {
  TaskProgress& progress = task.progress_;
  const bool has_work = progress.status.ok() && progress.blocks_done < task.blocks_ready_;
  const bool joins = has_work && !progress.queued && !progress.running;
  progress.queued |= joins;
  UpdateLoad(task);
  if (!joins) return;
  ++queued_tasks_;
  task.queued_at_ = clock_.Now();
  if (!task.long_ && long_tasks_ > 0) brief_until_ = task.queued_at_ + options_.brief_time;
  if (progress.launches == 0 && std::ranges::any_of(queues_, &Queue::has_busy_caller) &&
      !IsOfBusyCaller(task)) {
    make_way_until_ = task.queued_at_ + options_.brief_time;
  }
}

void Batcher::Dequeue(Task& task) {
  if (!std::exchange(task.progress_.queued, false)) return;
  task.progress_.queue_time += clock_.Now() - task.queued_at_;
  --queued_tasks_;
}

void Batcher::UpdateLoad(Task& task) {
  const TaskProgress& progress = task.progress_;
  Load load;
  if (progress.queued || progress.running) {
    const double cost = task.plan_.Cost({progress.blocks_done, task.blocks_ready_});
    load = {.cost = cost, .time = task.speed_->TimeFor(cost), .items = 1};
  } else if (task.load_.items == 0) {
    return;
  }
  QueueOf(task.options_.priority).Update(task.place_, &task, std::exchange(task.load_, load), load);
}

absl::Duration Batcher::TimeToGet(const Task& task, absl::Duration time) const {
  const auto own = static_cast<size_t>(task.options_.priority);
  time = queues_[own].TimeToGet(task.place_, time);
  absl::Duration total = time;
  for (size_t i = 0; i < queues_.size(); ++i) {
    if (i == own) continue;
    const absl::Duration share = time * PriorityTurns::kWeights[i] / PriorityTurns::kWeights[own];
    total += std::min(queues_[i].load().time, share);
  }
  return total;
}

absl::Status Batcher::CheckNewDeadline(const Task& task) {
  if (task.options_.deadline == absl::InfiniteFuture()) return absl::OkStatus();
  const absl::Time now = clock_.Now();
  const absl::Duration left = task.options_.deadline - now;
  const bool idle = queued_tasks_ == 0 && running_.empty();
  if (idle || left <= absl::ZeroDuration() || !task.speed_->IsRecent(now)) return absl::OkStatus();
  const absl::Duration own = task.speed_->TimeFor(task.cost_);
  const absl::Duration ahead = QueueOf(task.options_.priority).LoadAt(task.place_).time;
  const absl::Duration wait = TimeToGet(task, ahead + own) - own;
  if (own + wait * kMarginOnWait <= left) return absl::OkStatus();
  return Refuse(reason::kQueueTooLong, "the deadline is in ", Milliseconds(left),
                ", but the request would wait about ", Milliseconds(wait), " and run for ",
                Milliseconds(own));
}

absl::Status Batcher::CheckLeadersDeadline(const Task& task, absl::Time now) {
  const bool alone = queued_tasks_ == 1;
  if (task.options_.deadline == absl::InfiniteFuture() || alone || !task.speed_->IsRecent(now)) {
    return absl::OkStatus();
  }
  const TaskProgress& progress = task.progress_;
  absl::Duration needed =
      task.speed_->TimeFor(task.plan_.Cost({progress.blocks_done, task.plan_.blocks()}));
  double margin = kMarginOnceStarted;
  if (progress.launches == 0) {
    const int64_t in_class = QueueOf(task.options_.priority).LoadAt(task.place_).items;
    // The other workers run the next tasks of its class beside it.
    needed = TimeToGet(task, needed * std::min(in_class, workers_));
    margin = in_class > workers_ ? kMarginIfReplaceable : 1;
  }
  const absl::Duration left = task.options_.deadline - now;
  if (needed * margin <= left) return absl::OkStatus();
  return Refuse(reason::kDeadlineTooNear, "the deadline is in ", Milliseconds(left),
                ", but the work needs about ", Milliseconds(needed), ", and other work is waiting");
}

void Batcher::Stop(Task& task, const absl::Status& why) {
  task.progress_.status.Update(why);
  Dequeue(task);
  UpdateLoad(task);
}

void Batcher::StopAll(const absl::Status& why) {
  if (!device_status_.ok()) return;
  device_status_ = why;
  deferred_.emplace_back([this, why] { options_.on_device_failure(why); });
  for (Task* task : tasks_) {
    Stop(*task, why);
    deferred_.push_back(task->options_.on_progress);
  }
}

void Batcher::Dispatch() {
  while (!idle_workers_.empty()) {
    Batch batch = TakeBatch();
    if (batch.empty()) return;
    Worker* const worker = idle_workers_.back();
    idle_workers_.pop_back();
    deferred_.emplace_back([this, worker, batch = std::move(batch)] { Start(*worker, batch); });
  }
}

Batcher::Batch Batcher::TakeBatch() {
  const absl::Time now = clock_.Now();
  std::array<std::vector<Task*>, kPriorities.size()> ranked;
  PriorityTurns::Waiting waiting = {};
  for (size_t i = 0; i < ranked.size(); ++i) {
    ranked[i] = queues_[i].Rank();
    waiting[i] = std::ranges::any_of(ranked[i], [&](const Task* task) {
      mutex_.AssertHeld();
      return MayStart(*task, now);
    });
  }
  if (waiting == PriorityTurns::Waiting{}) return {};
  const auto leader = static_cast<size_t>(turns_.Next(waiting));
  Batch batch;
  Room room;
  bool open = Fill(ranked[leader], now, batch, room);
  for (size_t i = 0; i < ranked.size(); ++i) {
    if (open && i != leader) open = Fill(ranked[i], now, batch, room);
  }
  for (const auto& [task, slice] : batch) {
    task->started_busy_ = IsOfBusyCaller(*task);
    busy_tasks_running_ += task->started_busy_;
    long_tasks_running_ += task->long_;
  }
  return batch;
}

bool Batcher::KeepsBrief(const Task& task, absl::Time now) const {
  return task.long_ && now < brief_until_;
}

bool Batcher::IsOfBusyCaller(const Task& task) const {
  return queues_[static_cast<int>(task.options_.priority)].IsBusy(task.place_.caller);
}

bool Batcher::MakesWay(const Task& task, absl::Time now) const {
  return now < make_way_until_ && IsOfBusyCaller(task);
}

bool Batcher::MayStart(const Task& task, absl::Time now) const {
  if (!task.progress_.queued || task.held()) return false;
  if (busy_tasks_running_ > 0 && MakesWay(task, now)) return false;
  return !KeepsBrief(task, now) || long_tasks_running_ == 0;
}

bool Batcher::Fill(std::span<Task* const> tasks, absl::Time now, Batch& batch, Room& room) {
  // No task may make a launch too long for any member's deadline, even with all workers running.
  const double slowdown = kMarginOnWait * static_cast<double>(workers_);
  for (Task* const next : tasks) {
    Task& task = *next;
    if (!task.progress_.queued) continue;
    const absl::Duration time_left = task.options_.deadline - now;
    const bool may_start = MayStart(task, now);
    absl::Status late;
    if (time_left <= absl::ZeroDuration()) {
      late = Refuse(reason::kDeadlinePassed, "the deadline passed before the work could start");
    } else if (may_start && batch.empty()) {
      late = CheckLeadersDeadline(task, now);
    }
    if (!late.ok()) {
      Stop(task, late);
      deferred_.push_back(task.options_.on_progress);
    }
    if (!late.ok() || !may_start) continue;

    const WorkPlan& plan = task.plan_;
    WorkPlan::Slice slice = {task.progress_.blocks_done, task.blocks_ready_};
    const bool brief = KeepsBrief(task, now);
    const bool alone = task.must_run_alone_ || !plan.CanRepeat(slice);
    if (batch.empty()) {
      LaunchSize size = brief ? *options_.brief_launch_size : options_.launch_size;
      if (!brief && MakesWay(task, now)) size.flops *= kShareWhileMakingWay;
      room = {size.flops, options_.max_launch_segments};
      slice = plan.Cut(slice, size, room.segments);
    } else if (const Task& leader = *batch.front().task;
               alone || task.load_.cost > room.flops || brief != KeepsBrief(leader, now) ||
               plan.kernel() != leader.plan_.kernel() ||
               plan.CountSegments(slice) > room.segments ||
               (room.used_time + task.load_.time) * slowdown > std::min(room.time, time_left) ||
               (MakesWay(task, now) && task.place_.caller != leader.place_.caller)) {
      continue;
    }
    Dequeue(task);
    task.progress_.running = true;
    batch.push_back({&task, slice});
    const double cost = plan.Cost(slice);
    room.flops -= cost;
    room.segments -= plan.CountSegments(slice);
    room.time = std::min(room.time, time_left);
    room.used_time += task.speed_->TimeFor(cost);
    if (alone || room.flops <= 0 || std::ssize(batch) == options_.max_batch_tasks) return false;
  }
  return true;
}

absl::Duration Batcher::SharedTime() {
  const absl::Time now = clock_.Now();
  const absl::Duration passed = now - std::exchange(shared_time_at_, now);
  if (!running_.empty()) shared_time_ += passed / std::ssize(running_);
  return shared_time_;
}

void Batcher::Charge(const Batch& batch, absl::Duration time) {
  const absl::Time now = clock_.Now();
  double total = 0;
  for (const auto& [task, slice] : batch) total += task->plan_.Cost(slice);
  for (const auto& [task, slice] : batch) {
    const double cost = task->plan_.Cost(slice);
    const absl::Duration part = total > 0 ? time * (cost / total) : time / std::ssize(batch);
    task->speed_->Record(cost, part, now);
    QueueOf(task->options_.priority).Charge(task->place_, part);
  }
}

// Needs no lock: a running task can't be destroyed before Watch(), and its plan never changes.
void Batcher::Start(Worker& worker, const Batch& batch) {
  Launch launch;
  LaunchWork& work = launch.work;
  work.segments.reserve(batch.size());
  for (const auto& [task, slice] : batch) {
    task->plan_.AppendSegments(slice, work);
    if (slice.begin > 0) continue;
    work.copies.insert(work.copies.end(), task->uploads_.begin(), task->uploads_.end());
    work.quantizations.insert(work.quantizations.end(), task->quantizations_.begin(),
                              task->quantizations_.end());
  }
  launch.done = [this, &worker](const absl::StatusOr<absl::Duration>& kernel_time) {
    Finish(worker, kernel_time);
  };
  options_.on_launch(static_cast<int>(batch.size()));
  Watch(worker, batch);
  worker.Start(std::move(launch));
}

void Batcher::Watch(Worker& worker, const Batch& batch) {
  Running launch = {.batch = batch, .start = clock_.Now()};
  for (const auto& [task, slice] : batch) {
    launch.cost += task->plan_.WorstCost(slice, options_.launch_size);
  }
  const absl::MutexLock lock(&mutex_);
  double cost = launch.cost;
  for (const auto& [other_worker, other] : running_) cost += other.cost;
  const double sizes = std::max(1.0, cost / options_.launch_size.flops);
  launch.deadline = launch.start + options_.launch_timeout * sizes;
  launch.shared_start = SharedTime();
  running_.emplace(&worker, std::move(launch));
}

void Batcher::Finish(Worker& worker, const absl::StatusOr<absl::Duration>& kernel_time) {
  const Transaction transaction(*this);
  const absl::Duration shared_end = SharedTime();
  const auto launch = running_.extract(&worker);
  if (launch.empty()) return;  // CheckLaunches() gave the launch up.
  const Batch& batch = launch.mapped().batch;
  idle_workers_.push_back(&worker);
  if (kernel_time.ok()) Charge(batch, shared_end - launch.mapped().shared_start);
  if (absl::IsUnavailable(kernel_time.status())) StopAll(kernel_time.status());
  for (const auto& [task, slice] : batch) {
    TaskProgress& progress = task->progress_;
    progress.running = false;
    busy_tasks_running_ -= task->started_busy_;
    long_tasks_running_ -= task->long_;
    if (kernel_time.ok()) {
      progress.blocks_done = slice.end;
      progress.launches += 1;
      progress.largest_batch = std::max(progress.largest_batch, static_cast<int>(batch.size()));
      progress.kernel_time += *kernel_time;
    } else if (batch.size() > 1) {
      task->must_run_alone_ = true;
    } else {
      Stop(*task, kernel_time.status());
    }
    Enqueue(*task);
    deferred_.push_back(task->options_.on_progress);
  }
}

}  // namespace attnd
